#include <gtest/gtest.h>

#include "launcher/command.h"
#include "launcher/placement.h"

namespace halay::launcher {
namespace {

TEST(Placement, GivesEachCoreToOneRankWithItsHardwareThreads) {
  const std::vector<Core> cores{{0, 7}, {1, 8}, {2, 9}, {3, 10}, {4, 11}, {5, 12}, {6, 13}};
  for (int ranks = 1; ranks <= 7; ++ranks) {
    std::vector<Core> all;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<Core> share = share_of(cores, rank, ranks);
      EXPECT_TRUE(std::ssize(share) == 7 / ranks || std::ssize(share) == 7 / ranks + 1);
      all.insert(all.end(), share.begin(), share.end());
    }
    EXPECT_EQ(all, cores);
  }
  EXPECT_TRUE(share_of(cores, 7, 8).empty());
}

TEST(Command, EncodesEveryByteAsAPlainWord) {
  std::string word;
  for (int byte = 1; byte < 256; ++byte) word += static_cast<char>(byte);
  EXPECT_EQ(decode(encode(word)), word);
  EXPECT_EQ(encode(": --mca $x"), "+%3A%20--mca%20%24x");
  EXPECT_EQ(decode(encode("")), "");
}

}  // namespace
}  // namespace halay::launcher
