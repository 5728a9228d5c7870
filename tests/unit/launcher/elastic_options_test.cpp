#include "launcher/cli/options.h"
#include "launcher/spawn/mpirun/mpi_args.h"
#include "tests/support/scratch.h"
#include "tests/support/variables.h"
#include "tests/unit/launcher/refusal.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

class ElasticFlags : public testing::Test {
 protected:
  static Options options(const std::string& line) {
    return parse_options(split_like_shell(line + " x", "the test")).value();
  }

  static ElasticOptions elastic(const std::string& line) { return options(line).elastic.value(); }

  std::string config(const std::string& text) const {
    return " --config-file " + folder.write("c.yaml", text);
  }

  test::ScopedVariables variables;
  test::Scratch folder;
};

TEST_F(ElasticFlags, AreThoseOfHorovodrun) {
  const Options given = options(
      "-np 4 --min-num-proc 2 --max-np 8 --host-discovery-script 'cat hosts' --slots-per-host 3 "
      "--elastic-timeout 9 --reset-limit 0 --blacklist-cooldown-range 1 2.5 --silence-timeout 0.5");
  const ElasticOptions found = given.elastic.value();
  EXPECT_EQ(std::tuple(found.min_np, given.ranks, found.max_np), std::tuple(2, 4, 8));
  EXPECT_EQ(found.discovery_script, "cat hosts");
  EXPECT_EQ(found.slots_per_host, 3);
  EXPECT_EQ(found.timeout, 9s);
  EXPECT_EQ(found.reset_limit, 0);
  EXPECT_EQ(found.cooldown.value().least, 1s);
  EXPECT_EQ(found.cooldown.value().most, 2500ms);
  EXPECT_EQ(found.silence_timeout, 500ms);
  EXPECT_EQ(given.controller, Controller::Direct);
  EXPECT_EQ(given.command, StringList{"x"});
  EXPECT_EQ(given.notes, StringList{});
  for (const std::string range : {"=3 4", " 3,4", " '3 4'"})
    EXPECT_EQ(elastic("--min-np 1 --blacklist-cooldown-range" + range).cooldown.value().most, 4s);
}

TEST_F(ElasticFlags, CompleteTheSizes) {
  EXPECT_EQ(elastic("-np 3 --host-discovery-script f").min_np, 3);
  EXPECT_EQ(elastic("-np 3 --min-np 1").max_np, kMostRanks);
  EXPECT_EQ(options("--min-np 2").ranks, 2);
  EXPECT_EQ(options("--min-np 2 -H a:2,b:3").ranks, 5);
  EXPECT_EQ(options("--min-np 2 --max-np 4 -H a:2,b:3").ranks, 4);
}

TEST_F(ElasticFlags, CountBeforeTheFileAndThatBeforeVariables) {
  variables.set("HOROVOD_ELASTIC_TIMEOUT", "7");
  variables.set("HOROVOD_GLOO_TIMEOUT_SECONDS", "8");
  EXPECT_EQ(elastic("--min-np 1").timeout, 7s);
  EXPECT_EQ(elastic("--min-np 1").silence_timeout, 8s);
  const std::string file = config(
      "elastic:\n  min_np: 2\n  max_np: 6\n  host_discovery_script: ./f\n  slots_per_host: 2\n"
      "  timeout: 5\n  reset_limit: 3\n  blacklist_cooldown_range: [10, 100]\n"
      "  silence_timeout: 1.5\n");
  const ElasticOptions found = elastic("-np 4 --max-np 5" + file);
  EXPECT_EQ(std::tuple(found.min_np, found.max_np), std::tuple(2, 5));
  EXPECT_EQ(found.discovery_script, "./f");
  EXPECT_EQ(found.slots_per_host, 2);
  EXPECT_EQ(found.timeout, 5s);
  EXPECT_EQ(found.reset_limit, 3);
  EXPECT_EQ(found.cooldown.value().most, 100s);
  EXPECT_EQ(found.silence_timeout, 1500ms);
  EXPECT_EQ(elastic("--gloo-timeout-seconds 3" + file).silence_timeout, 3s);
}

TEST_F(ElasticFlags, GetANoteInAFixedJob) {
  const Options given = options("-np 2 --max-np 4 --reset-limit 1");
  EXPECT_FALSE(given.elastic);
  ASSERT_EQ(given.notes.size(), 1);
  EXPECT_TRUE(
      test::mentions(given.notes[0], {"--max-np, --reset-limit have no effect", "--min-np"}));
}

TEST_F(ElasticFlags, MustNotContradictEachOther) {
  for (const auto& row : std::initializer_list<std::pair<std::string, std::string>>{
           {"-np 2 --min-np 3", "--min-np is 3, which is more than -np, 2"},
           {"-np 3 --min-np 1 --max-np 2", "-np is 3, which is more than --max-np, 2"},
           {"--min-np 3 --max-np 2", "--min-np is 3, which is more than --max-np, 2"},
           {"--min-np 3 -H a:2", "more than the hosts' slots, 2"},
           {"--min-np 0", "--min-np is \"0\", but must be a whole number from 1"},
           {"--min-np 1 --reset-limit -1", "--reset-limit is \"-1\""},
           {"--min-np 1 --mpi", "--mpi asks for MPI"},
           {"--min-np 1 --mpi-args=-q", "--mpi-args asks for MPI"},
           {"--host-discovery-script f", "needs -np"},
           {"-np 1 --host-discovery-script ''", "is empty"},
           {"-H a --host-discovery-script f", "leave out -H"},
           {"--min-np 1 --silence-timeout 0", "--silence-timeout is \"0\""},
           {"--min-np 1 --elastic-timeout nan", "--elastic-timeout is \"nan\""},
           {"--min-np 1 --blacklist-cooldown-range 5 2", "MIN is above MAX"},
           {"--min-np 1 --blacklist-cooldown-range 5", "needs two numbers"},
           {"--blacklist-cooldown-range 5 --min-np 1", "needs two numbers: MIN MAX"}}) {
    EXPECT_TRUE(refuses([&] { options(row.first); }, {row.second})) << row.first;
  }
  EXPECT_TRUE(refuses([&] { options("--min-np 1" + config("controller: mpi")); },
                      {"c.yaml:1) asks for MPI"}));
  EXPECT_TRUE(refuses([&] { options(config("elastic: {blacklist_cooldown_range: [1]}")); },
                      {"c.yaml:1: elastic.blacklist_cooldown_range must be two numbers"}));
}

}  // namespace
}  // namespace halay::launcher
