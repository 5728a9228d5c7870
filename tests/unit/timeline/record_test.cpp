#include <sys/resource.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include <csignal>
#include <random>

#include "support/cores.h"
#include "support/text.h"
#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "timeline/record/link.h"
#include "timeline/record/scheduler.h"
#include "timeline/record/stages.h"
#include "timeline/record/trace_file.h"
#include "torch_ops/tracing/forward_finder.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using timeline::Recorder;
using timeline::TraceFile;

// Later than any recorder's start.
constexpr timeline::Time kOrigin{1'000'000h};

struct Started : Recorder {
  explicit Started(int rank = 0, std::size_t max_bytes = 1 << 20, const std::string& host = "host")
      : Recorder(rank) {
    start(kOrigin, max_bytes, timeline::Args().add("host", host));
  }
};

void no_error(const std::string& reason) {
  ADD_FAILURE() << reason;
}

json events_of(Recorder& recorder) {
  return json::parse('[' + recorder.take().substr(1) + ']');
}

TEST(Timeline, MergesRanksIntoOneArray) {
  const Scratch scratch;
  {
    TraceFile file(scratch / "t.json", no_error);
    EXPECT_EQ(json::parse(read_file(scratch / "t.json")), json::array());
    for (int rank = 0; rank < 2; ++rank) {
      Started recorder(rank);
      recorder.work({"work", kOrigin + 1'002'003ns, kOrigin + 1'002'010ns}, 7);
      file.append(recorder.take());
    }
  }
  const json events = json::parse(read_file(scratch / "t.json"));
  ASSERT_EQ(events.size(), 12);
  EXPECT_EQ(events[6]["args"]["name"], "rank 1");
  EXPECT_EQ(events[6]["args"]["halay_format"], 1);
  EXPECT_EQ(events[11], json::parse(R"({"ph": "X", "name": "work", "cat": "engine", "pid": 2,
      "tid": 2000002, "ts": 1002.003, "dur": 0.007, "args": {"batch": 7}})"));
}

TEST(Timeline, KeepsAnyNameAsText) {
  const std::string hostile = "\"},{\\\n\t\x01 \xc3\xa9 </script>";
  Started recorder(0, 1 << 20, hostile);
  recorder.span("tensor", {hostile, kOrigin, kOrigin + 1us},
                timeline::Args().add("error", hostile));
  recorder.span("tensor", {"bad \xff byte", kOrigin, kOrigin + 1us}, {});
  const json events = events_of(recorder);
  EXPECT_EQ(events[0]["args"]["host"], hostile);
  EXPECT_EQ(events[5]["name"], hostile);
  EXPECT_EQ(events[5]["args"]["error"], hostile);
  EXPECT_EQ(events[7]["name"], "bad \xef\xbf\xbd byte");
}

TEST(Timeline, StopsAtItsLimitWithWholeSpansAndCountsTheRest) {
  Started recorder(0, 5000);
  for (int i = 0; i < 100; ++i) recorder.span("tensor", {"w", kOrigin, kOrigin + 1us}, {});
  recorder.stop("stop");
  const std::string lines = recorder.take();
  EXPECT_LE(lines.size(), 5000);
  const json events = json::parse('[' + lines.substr(1) + ']');
  const int dropped = events[events.size() - 2]["args"]["count"];
  EXPECT_EQ(events.size(), 5 + 2 * (100 - dropped) + 3);
}

TEST(Timeline, JoinsChunksAndPartsWaitsThatOverlap) {
  Started recorder;
  recorder.take();
  for (const auto at : {0us, 11us, 22us, 100us})
    recorder.work({"sum", kOrigin + at, kOrigin + at + 10us}, 1);
  const json work = events_of(recorder);
  ASSERT_EQ(work.size(), 2);
  EXPECT_EQ(work[0]["dur"], 32);
  for (const auto at : {0us, 5us, 10us})
    recorder.wait({"BLOCKED", kOrigin + at, kOrigin + at + 10us}, {});
  const json waits = events_of(recorder);
  EXPECT_NE(waits[0]["tid"], waits[2]["tid"]);  // A row's name comes between.
  EXPECT_EQ(waits[0]["tid"], waits[3]["tid"]);
}

TEST(Timeline, TakesTwoOptimizersAfterOneBackwardForOneStep) {
  const auto recorder = std::make_shared<Started>();
  timeline::start_stages(recorder);
  for (int step = 0; step < 3; ++step) {
    timeline::enter_backward({});
    timeline::leave_backward();
    for (int i = 0; i < 2; ++i) timeline::end_step(timeline::StepEnd::ByOptimizer);
  }
  EXPECT_EQ(timeline::progress_now().steps, 3);
  timeline::stop_stages(*recorder);
  EXPECT_FALSE(timeline::records_stages());
}

// In each pass, other work makes `nodes` in as many microseconds, and the model's first node comes
// at 1 ms. A layer may run before it. Backward begins at 3 ms.
class ForwardPass : public testing::Test {
 protected:
  Duration start(int nodes, std::optional<Duration> layer = {}) {
    finder_.reset();
    bool listens = true;
    for (int node = 0; node < nodes && listens; ++node)
      listens = finder_.see(node, false, kOrigin + node * 1us);
    if (listens && layer) finder_.see(nodes, true, kOrigin + *layer);
    if (listens) finder_.see(nodes, true, kOrigin + 1ms);
    if (listens) finder_.see(nodes + 1, false, kOrigin + 2ms);
    return finder_.find(nodes, kOrigin + 3ms).value() - kOrigin;
  }

 private:
  detail::ForwardFinder finder_;
};

TEST_F(ForwardPass, BeginsAfterLoggingAndBeforeAFrozenLayer) {
  EXPECT_LT(start(50, 500us), 50us);  // It has yet to learn how long to listen.
  EXPECT_EQ(start(50, 500us), 500us);
  EXPECT_EQ(start(50), 1ms);
}

TEST_F(ForwardPass, LeavesOutAnEvaluation) {
  for (int pass = 0; pass < 30; ++pass)
    EXPECT_EQ(pass % 5 == 4 ? start(0, 100us) : start(0), 1ms) << pass;
  EXPECT_EQ(start(500), 1ms);  // With autograd on.
}

TEST_F(ForwardPass, KeepsAFrozenPartThatRunsInEveryOtherPass) {
  for (int pass = 0; pass < 30; pass += 2) {
    EXPECT_EQ(start(0, 900us), 900us);
    EXPECT_EQ(start(0), 1ms);
  }
  EXPECT_EQ(start(0, 100us), 900us);  // After an evaluation.
}

TEST(Timeline, GivesTheSchedulersFiguresForTheProcessesOwnCpus) {
  const Scratch proc;
  const std::vector<int> own = allowed_cpus(0);
  const auto write = [&](int ticks, const std::map<int, int>& waited_ms) {
    std::string stat = "cpu  1 1 1 1\n";
    for (const int cpu : own)
      stat += concat("cpu", cpu, ' ', cpu == own[0] ? ticks : 0, " 0 0 9\n");
    proc.write("stat", concat(stat, "cpu9999 ", 5 * ticks, " 0 0 0\nintr 1\n"));
    std::filesystem::remove_all(proc / "self");
    for (const auto& [thread, waited] : waited_ms)
      proc.write(concat("self/task/", thread, "/schedstat"), concat("5 ", waited, "000000 3\n"));
  };
  Started recorder;
  recorder.take();
  write(0, {{1, 500}, {2, 900}});
  timeline::SchedulerSampler sampler(proc.path(), kOrigin);
  // In 100 s, one thread has ended and one has begun.
  write(static_cast<int>(75 * sysconf(_SC_CLK_TCK)), {{1, 40'500}, {3, 10'000}});
  sampler.sample(recorder, kOrigin + 1ms);
  sampler.sample(recorder, kOrigin + 100s);
  const json events = events_of(recorder);
  ASSERT_EQ(events.size(), 1);
  EXPECT_EQ(events[0]["args"], json::parse(R"({"running": 0, "waiting": 50, "longest_waiting": 40,
      "all_processes": 75})"));

  write(0, {});
  sampler.sample(recorder, kOrigin + 1h);
  EXPECT_EQ(recorder.take(), "");
}

TEST(Timeline, NamesTheInterfaceThatCarriedMost) {
  const Scratch net;
  const auto set = [&](const std::string& name, int sent, int received, int speed) {
    std::filesystem::create_directories(net / (name + "/statistics"));
    net.write(name + "/statistics/tx_bytes", std::to_string(sent));
    net.write(name + "/statistics/rx_bytes", std::to_string(received));
    net.write(name + "/speed", std::to_string(speed));
  };
  set("lo", 0, 0, -1);
  set("eth0", 9000, 9000, 1000);
  set("eth1", 10, 10, 25'000);
  const timeline::LinkFinder finder(net.path());
  const auto describe = [&] {
    Started recorder;
    timeline::Args args;
    finder.describe(args);
    recorder.instant("end", args);
    return events_of(recorder).back().value("args", json());
  };
  set("lo", 9000, 9000, -1);
  EXPECT_EQ(describe(), json());
  set("eth0", 9100, 9100, 1000);
  set("eth1", 20, 510, 25'000);
  EXPECT_EQ(describe(), json::parse(R"({"link": "eth1", "link_bytes": 500, "link_mbits": 25000})"));
  set("eth0", 9900, 9100, -1);
  EXPECT_EQ(describe(), json::parse(R"({"link": "eth0", "link_bytes": 900})"));
}

TEST(Timeline, GivesOverlappingWorkOfAGpuFurtherRows) {
  Started recorder;
  recorder.device_work({"first", kOrigin, kOrigin + 2us}, 1, 0, "GPU-a");
  recorder.device_work({"beside", kOrigin + 1us, kOrigin + 3us}, 2, 0, "GPU-a");
  recorder.device_work({"after", kOrigin + 2us, kOrigin + 4us}, 3, 0, "GPU-a");
  std::map<std::string, int> rows;
  for (const json& event : events_of(recorder)) {
    if (event["ph"] == "X") rows[event["name"]] = event["tid"];
  }
  EXPECT_EQ(rows, (std::map<std::string, int>{
                      {"first", 3'000'001}, {"beside", 2'000'000'001}, {"after", 3'000'001}}));
}

TEST(Timeline, IsExtendedOnlyIfItIsWhole) {
  const Scratch scratch;
  timeline::append_to_finished_trace(scratch.write("t.json", "[\n1\n]\n"), ",\n2");
  EXPECT_EQ(read_file(scratch / "t.json"), "[\n1,\n2\n]\n");
  for (const std::string other : {"", "[\n]\n", "[\n1,\n2", "the user's notes\n"}) {
    timeline::append_to_finished_trace(scratch.write("t.json", other), ",\n2");
    EXPECT_EQ(read_file(scratch / "t.json"), other);
  }
  timeline::append_to_finished_trace(scratch / "none.json", ",\n2");
  EXPECT_FALSE(std::filesystem::exists(scratch / "none.json"));
}

// This host's clock is an hour ahead and gains 100 ppm, and some messages queue for 50 ms.
TEST(Timeline, FollowsADriftingClockAndNeverRunsBackwards) {
  std::mt19937 random(3);
  const auto here = [](std::chrono::nanoseconds there) {
    return timeline::Time(1h + there + there / 10'000);
  };
  const auto delay = [&] { return 20us + random() % 40 * 1us + (random() % 4 == 0 ? 50ms : 0ms); };
  timeline::OriginFinder finder;
  std::optional<timeline::TraceClock> clock;
  std::chrono::nanoseconds now = 0s, last = 0s;
  while (now < 600s) {
    const timeline::Time sent = here(now);
    const std::chrono::nanoseconds answered = now += delay();
    now += delay();
    if (finder.add(sent, answered, here(now))) {
      clock ? clock->move_origin(finder.origin(), here(now)) : void(clock.emplace(finder.origin()));
    }
    if (!clock) continue;
    for (const auto pause : {0ms, 50ms}) {
      const std::chrono::nanoseconds read = clock->at(here(now += pause));
      ASSERT_GE(read, std::exchange(last, read));
      ASSERT_LT(std::chrono::abs(read - now), 300us);
    }
  }
}

TEST(Timeline, StaysValidWhenTheDiskIsFull) {
  const Scratch scratch;
  std::vector<std::string> errors;
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit small{2000, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  {
    TraceFile file(scratch / "t.json",
                   [&](const std::string& reason) { errors.push_back(reason); });
    Started recorder;
    for (int i = 0; i < 100; ++i) {
      recorder.work({"work", kOrigin, kOrigin}, i);
      file.append(recorder.take());
    }
  }
  setrlimit(RLIMIT_FSIZE, &before);
  static_cast<void>(std::signal(SIGXFSZ, handler));
  EXPECT_EQ(errors, std::vector<std::string>{"File too large"});
  EXPECT_TRUE(json::accept(read_file(scratch / "t.json")));
}

}  // namespace
}  // namespace halay::test
