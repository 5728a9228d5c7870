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

// LibTorch's workers take much longer to start.
TEST(Chaos, WithLibTorch) {
  if (std::string_view(HALAY_ELASTIC_TORCH_WORKER).empty()) GTEST_SKIP() << "needs LibTorch";
  ChaosOptions options = given;
  options.uses_torch = true;
  options.faults = (given.faults + 2) / 3;
  run_chaos({.hosts = {"localhost"}, .slots = 4, .halayrun = halayrun_with}, options);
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
         {"--faults", cli::positive(given.faults),
          "How many in each test, and a third of that in Chaos.WithLibTorch"},
         {"--silence-timeout", cli::positive(given.silence_timeout), "As halayrun's, in seconds"},
         {"--torch", cli::flag(given.uses_torch), "Use LibTorch's workers in every test"},
         {"--verbose", cli::flag(given.is_verbose), "Print each burst of faults"}}}}};
  const std::string answer = cli::parse(program, {argv + 1, argv + argc}).answer;
  std::cout << answer;
  return answer.empty() ? RUN_ALL_TESTS() : 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return halay::cli::UsageError::kExitCode;
}
