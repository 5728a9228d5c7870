// Whole runtimes as threads of this process, on a transport that delays and reorders messages and
// kills ranks. HALAY_SIMULATION_SEED and HALAY_SIMULATION_JOBS choose the first job and how many.

#include <climits>
#include <filesystem>
#include <fstream>
#include <latch>
#include <set>

#include "runtime/core/launch_environment.h"
#include "runtime/transport/threads/thread_job.h"
#include "tests/conformance/random_program.h"

namespace halay::test {
namespace {

struct SimulatedJob {
  std::vector<Settings> ranks;
  threads::Faults faults;
};

// Ranks 0 and 1 are on different hosts, so messages never stop going through the transport.
SimulatedJob draw_job(unsigned seed) {
  std::mt19937 random(seed);
  Settings settings{.log_level = LogLevel::Error};
  settings.stall_shutdown_time = std::chrono::seconds(60);
  if (random() % 2 == 0) settings.chunk_bytes = 64 << random() % 8;
  if (random() % 3 == 0) settings.fusion_threshold = random() % 5000;
  if (random() % 3 == 0) settings.cache_capacity = random() % 6;
  if (random() % 4 == 0) settings.cpu_operations = CpuOperations::Mpi;
  SimulatedJob job{std::vector(2 + random() % 6, settings),
                   {.seed = seed, .longest_delay = std::chrono::microseconds(random() % 1000)}};
  for (std::size_t rank = 0; rank < job.ranks.size(); ++rank) {
    job.ranks[rank].host_id = concat("host", rank < 2 ? rank : random() % 3);
  }
  return job;
}

void for_each_seed(const std::function<void(unsigned seed)>& test) {
  const int first = number_in("HALAY_SIMULATION_SEED").value_or(0);
  for (int seed = first; seed < first + number_in("HALAY_SIMULATION_JOBS").value_or(25); ++seed) {
    test(seed);
    ASSERT_FALSE(testing::Test::HasFailure()) << "with HALAY_SIMULATION_SEED=" << seed;
  }
}

// Runs a random program on every rank, and returns the errors that ended it. The runtimes are shut
// down and left in `runtimes`. No rank shuts down before all are done, as a killed one never would.
std::vector<std::optional<Error>> run(const SimulatedJob& job, int ops,
                                      std::vector<std::unique_ptr<Runtime>>& runtimes) {
  const int size = static_cast<int>(job.ranks.size());
  const std::vector<JobConnection> connections = threads::connect(size, job.faults);
  std::vector<std::optional<Error>> errors(size);
  runtimes.resize(size);
  std::latch done(size);
  std::vector<std::jthread> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    ranks[rank] = std::jthread([&, rank] {
      try {
        runtimes[rank] = std::make_unique<Runtime>(job.ranks[rank], connections[rank]);
        RandomProgram(*runtimes[rank], job.faults.seed).run(ops);
      } catch (const Error& error) {
        errors[rank] = error;
      }
      done.arrive_and_wait();
      if (runtimes[rank]) runtimes[rank]->shutdown();
    });
  }
  ranks.clear();
  return errors;
}

// What a runtime takes of the system, as lines of text.
std::multiset<std::string> resources_in_use() {
  std::multiset<std::string> used;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("/dev/shm/") != std::string::npos) used.insert(line);
  }
  for (const auto& file : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    used.insert(std::filesystem::read_symlink(file, closed));
  }
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name.starts_with("halay-")) used.insert(name);
  }
  return used;
}

class Simulation : public testing::Test {
 protected:
  void SetUp() override {
    if (detect_job()) GTEST_SKIP() << "it runs without a launcher";
    shutdown();  // The process-wide runtime has a thread too.
  }

  void TearDown() override { init(); }
};

// A thread that has been joined may be listed for a moment longer.
void expect_resources(const std::multiset<std::string>& expected) {
  for (int i = 0; i < 1000 && resources_in_use() != expected; ++i) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  EXPECT_EQ(resources_in_use(), expected);
}

TEST_F(Simulation, GivesRightResultsHoweverMessagesAreDelayedAndThenFreesEverything) {
  const auto before = resources_in_use();
  for_each_seed([&](unsigned seed) {
    std::vector<std::unique_ptr<Runtime>> runtimes;
    for (const std::optional<Error>& error : run(draw_job(seed), 60, runtimes)) {
      EXPECT_FALSE(error) << error->what();
    }
    expect_resources(before);
  });
}

TEST_F(Simulation, NamesAKilledRankToAllOthersAndThenFreesEverything) {
  const auto before = resources_in_use();
  for_each_seed([&](unsigned seed) {
    SimulatedJob job = draw_job(seed);
    std::mt19937 random(seed + 1);
    const auto victim = static_cast<int>(random() % job.ranks.size());
    job.faults.victim = victim;
    job.faults.kill_at =
        1 + random() % (200 * job.ranks.size());  // About a third fall in the start.
    std::vector<std::unique_ptr<Runtime>> runtimes;
    for (const std::optional<Error>& error : run(job, INT_MAX, runtimes)) {
      ASSERT_TRUE(error);
      EXPECT_EQ(error->code(), ErrorCode::Aborted) << error->what();
      EXPECT_TRUE(mentions(error->what(), {concat("rank ", victim, " is lost")}));
    }
    expect_resources(before);
  });
}

TEST_F(Simulation, NamesAKilledRankToThoseThatFetchAndThenFreesEverything) {
  const auto before = resources_in_use();
  const auto source =
      std::make_shared<const Source>([](std::string_view) { return std::string(100'000, 'x'); });
  for (unsigned seed = 0; seed < 5; ++seed) {
    SimulatedJob job = draw_job(seed);
    const int size = static_cast<int>(job.ranks.size());
    job.faults.victim = 1;
    job.faults.kill_at = 300 * size + seed;
    const std::vector<JobConnection> connections = threads::connect(size, job.faults);
    std::latch exposed(size), done(size);
    std::vector<std::jthread> ranks(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank] = std::jthread([&, rank] {
        Runtime own(job.ranks[rank], connections[rank]);
        own.expose("x", source);
        exposed.arrive_and_wait();
        EXPECT_TRUE(fails(ErrorCode::Aborted, {"rank 1 is lost"}, [&] {
          while (true) own.fetch(std::array{rank == 1 ? 0 : 1}, "x", "");
        }));
        done.arrive_and_wait();
      });
    }
    ranks.clear();
    expect_resources(before);
  }
}

}  // namespace
}  // namespace halay::test
