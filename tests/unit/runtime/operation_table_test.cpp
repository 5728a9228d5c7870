#include "runtime/engine/operation_table.h"

#include <gtest/gtest.h>

namespace halay {
namespace {

TEST(OperationTable, HandsOutAnOpAgainOnlyWhenNobodyHoldsIt) {
  for (std::uint8_t holds = 0; holds <= Operation::kAllHolds; ++holds) {
    OperationTable table;
    Operation* first = table.claim("a");
    first->holds = holds;
    const Operation* second = table.claim("a");
    EXPECT_EQ(second == nullptr, (holds & (Operation::kIncomplete | Operation::kUnseen)) != 0);
    EXPECT_EQ(second == first, holds == 0);
    table.clear_idle();
    EXPECT_EQ(table.size(), holds == 0 ? 0 : 1);
  }
}

TEST(OperationTable, IsNotMisledByAChangeOfOrder) {
  OperationTable table;
  for (const char name : std::string("abcabcacbbca"))
    EXPECT_EQ(table.claim({name})->key, std::string{name});
  EXPECT_EQ(table.size(), 3);
}

TEST(OperationTable, ForgetsOneOffsAndKeepsWhatIsHeldOrRepeated) {
  OperationTable table;
  Operation* held = table.claim("held");
  held->holds = Operation::kWork;
  held->number = table.claim("loop")->number = 7;
  for (int i = 0; i < 50'000; ++i) {
    table.claim("once." + std::to_string(i));
    if (i % 100 == 0) {
      ASSERT_EQ(table.claim("loop")->number, 7);
    }
    ASSERT_LE(table.size(), 1024);
  }
  held->holds = 0;
  EXPECT_EQ(table.claim("held")->number, 7);
}

TEST(OperationTable, FreesOpsWithAutomaticNamesAsTheyEnd) {
  OperationTable table;
  const Operation* named = table.claim("unnamed.1", /*reusable=*/false);
  ASSERT_EQ(table.claim("unnamed.1"), named);
  for (int i = 2; i < 100; ++i) {
    ASSERT_NE(table.claim("unnamed." + std::to_string(i), /*reusable=*/false), nullptr);
    EXPECT_EQ(table.size(), 2);
  }
  EXPECT_EQ(table.claim("unnamed.1"), named);
}

}  // namespace
}  // namespace halay
