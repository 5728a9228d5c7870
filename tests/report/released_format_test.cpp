// The files traces/22b9d75.* were written by the code of the released commit 22b9d75, and are never
// recorded again. Each trace is the whole file of `halayrun -np 2 --timeline t.json trainer`, with
// that commit's trainer and the fault in its name. A .report.json is what that commit's
// `halay-report --json t.json` printed.

#include "tests/report/findings.h"

namespace halay::test {
namespace {

TEST_F(Findings, OfReleasedTimelinesKeepEachFigureAndField) {
  for (const std::string name : {"22b9d75", "22b9d75.straggler"}) {
    const nlohmann::json then = nlohmann::json::parse(read_file(unpack(name + ".report.json.gz")));
    ASSERT_TRUE(finds({unpack(name + ".json.gz")}, findings_of(then), {"12 steps"}));
    EXPECT_EQ(report["notes"], then["notes"]);
    EXPECT_EQ(report["sees_all_waits"], true);

    const nlohmann::json values = then.flatten();
    for (const auto& [key, value] : values.items()) {
      const nlohmann::json& now = report.at(nlohmann::json::json_pointer(key));
      if (value.is_number()) {
        EXPECT_NEAR(now, value, 1e-6 * (1 + value.get<double>())) << key;
      } else if (value.is_null()) {
        EXPECT_TRUE(now.empty()) << key;
      } else if (key != "/file") {
        EXPECT_EQ(now, value) << key;
      }
    }
  }
}

}  // namespace
}  // namespace halay::test
