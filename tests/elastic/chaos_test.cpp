#include "tests/elastic/chaos.h"

#include <iostream>

#include "support/command_line.h"
#include "tests/hosts/testbed.h"

namespace halay::test {
namespace {

ChaosOptions given;

TEST(Chaos, OnOneHost) {
  run_chaos({.hosts = {"localhost"}, .slots = 5, .halayrun = halayrun_with}, given);
}

using ChaosOnHosts = Testbed;
INSTANTIATE_TEST_SUITE_P(Three, ChaosOnHosts, testing::Values(no_mpi()),
                         testing::PrintToStringParamName());

TEST_P(ChaosOnHosts, WithCuts) {
  const auto set_cut = [](int host, bool is_cut) {
    shell(concat("ip -n testswitch link set port", host, is_cut ? " nomaster" : " master br0"));
  };
  run_chaos({.hosts = {"testhost1", "testhost2", "testhost3"},
             .slots = 2,
             .halayrun = [this](const Words& arguments) { return halayrun(arguments); },
             .set_cut = set_cut},
            given);
  EXPECT_TRUE(nothing_is_left());
}

}  // namespace
}  // namespace halay::test

int main(int argc, char** argv) try {
  using namespace halay;
  using test::given;
  testing::InitGoogleTest(&argc, argv);
  const cli::Program program{
      "chaos_tests",
      "Kills, stops, cuts off and adds the ranks of an elastic job at random moments.",
      {{"Options",
        {{"--seed", cli::positive(given.seed), "For the choice of faults and moments"},
         {"--faults", cli::positive(given.faults), "How many, in each test"},
         {"--silence-timeout", cli::text(given.silence_timeout, "SECONDS"), "As halayrun's"},
         {"--verbose", cli::flag(given.is_verbose), "Print each burst of faults"}}}}};
  const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
  std::cout << answer;
  return answer.empty() ? RUN_ALL_TESTS() : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return halay::cli::UsageError::kExitCode;
}
