#include <sys/resource.h>

#include <nlohmann/json.hpp>

#include <csignal>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"
#include "timeline/recorder.h"
#include "timeline/trace_file.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using timeline::Recorder;
using timeline::TraceFile;

constexpr timeline::Time kOrigin{1s};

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
      Recorder recorder(rank, "host", kOrigin, 1 << 20);
      recorder.slice({"work", kOrigin + 1'002'003ns, kOrigin + 1'002'010ns}, {});
      file.append(recorder.take());
    }
  }
  const json events = json::parse(read_file(scratch / "t.json"));
  ASSERT_EQ(events.size(), 8);
  EXPECT_EQ(events[4]["args"]["name"], "rank 1");
  EXPECT_EQ(events[7],
            json::parse(R"({"ph": "X", "name": "work", "cat": "engine", "pid": 2, "tid": 2,
                                       "ts": 1002.003, "dur": 0.007})"));
}

TEST(Timeline, KeepsAnyNameAsText) {
  const std::string hostile = "\"},{\\\n\t\x01 \xc3\xa9 </script>";
  Recorder recorder(0, hostile, kOrigin, 1 << 20);
  recorder.span("tensor", {hostile, kOrigin, kOrigin + 1us},
                timeline::Args().add("error", hostile));
  recorder.span("tensor", {"bad \xff byte", kOrigin, kOrigin + 1us}, {});
  const json events = events_of(recorder);
  EXPECT_EQ(events[0]["args"]["host"], hostile);
  EXPECT_EQ(events[3]["name"], hostile);
  EXPECT_EQ(events[3]["args"]["error"], hostile);
  EXPECT_EQ(events[5]["name"], "bad \xef\xbf\xbd byte");
}

TEST(Timeline, StopsAtItsLimitWithWholeSpansAndCountsTheRest) {
  Recorder recorder(0, "host", kOrigin, 5000);
  for (int i = 0; i < 100; ++i) recorder.span("tensor", {"w", kOrigin, kOrigin + 1us}, {});
  EXPECT_LT(recorder.buffered_bytes(), 5300);
  const std::uint64_t dropped = recorder.note_dropped(kOrigin + 2us);
  const json events = events_of(recorder);
  EXPECT_EQ(events.size(), 3 + 2 * (100 - dropped) + 1);
  EXPECT_EQ(events.back()["args"]["count"], dropped);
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
    Recorder recorder(0, "host", kOrigin, 1 << 20);
    for (int i = 0; i < 100; ++i) {
      recorder.slice({"work", kOrigin, kOrigin}, {});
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
