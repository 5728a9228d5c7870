// The timeline of an elastic job, and halay-report on it.

#include <filesystem>
#include <map>
#include <vector>

#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/jobs/job.h"
#include "tests/jobs/trace.h"
#include "tests/report/report.h"

namespace halay::test {
namespace {

using Json = nlohmann::json;

// Each worker is a pretended host, with a clock that is hours off and drifts by up to 15%.
constexpr const char* kOwnClock =
    "exec env HALAY_HOST_ID=host$HALAYRUN_WORKER FAULTY_CLOCK=$HALAYRUN_WORKER "
    "LD_PRELOAD=" HALAY_FAULTY_SYSTEM " \"$@\"";

Words traced_job(Words flags, const Words& arguments) {
  flags.insert(flags.begin(), {HALAY_BIN "/halayrun", "-np", "3"});
  flags.insert(flags.end(), {HALAY_ELASTIC_WORKER, "--folder", "."});
  flags.insert(flags.end(), arguments.begin(), arguments.end());
  return flags;
}

// The events of that name, by worker.
std::map<int, std::vector<Json>> events_named(const std::string& path, const std::string& name) {
  std::map<int, std::vector<Json>> events;
  for (const Json& event : Json::parse(read_file(path))) {
    if (event.at("name") == name) events[event.at("pid").get<int>() - 1].push_back(event);
  }
  return events;
}

double end_of(const Json& slice) {
  return slice.at("ts").get<double>() + slice.at("dur").get<double>();
}

// With --min-np 3, the job waits for the newcomer, so its course is fixed.
TEST(ElasticTimeline, GoesOnWhenRankZeroIsKilled) {
  Job job(traced_job({"--min-np", "3", "--timeline", "t.json", "sh", "-c", kOwnClock, "sh"},
                     {"--step-ms", "20", "--commit-every", "4", "--fault", "0:step:10:kill"}));
  ASSERT_TRUE(succeeds(job));
  EXPECT_TRUE(has_trained_exactly(job.folder().path()));
  EXPECT_EQ(job.count("\"ph\""), 0) << "events have reached the console";
  const std::string path = job.folder() / "t.json";
  std::map<int, std::string> tracks;
  for (auto& [worker, events] : events_named(path, "process_name"))
    tracks[worker] = events.at(0).at("args").at("name");
  EXPECT_EQ(tracks, (decltype(tracks){{0, "worker 0"},
                                      {1, "worker 1"},
                                      {2, "worker 2"},
                                      {3, "worker 3"},
                                      {999'998, "halayrun"}}));

  auto begins = events_named(path, "ROUND_BEGIN");
  ASSERT_EQ(begins[1].size(), 2);
  EXPECT_EQ(begins[1][0]["args"]["rank"], 1);
  EXPECT_EQ(begins[1][1]["args"]["rank"], 0);
  EXPECT_EQ(begins[3].at(0)["args"]["rank"], 2);
  EXPECT_EQ(events_named(path, "STEP")[1].size(), 10 + 27 - 8);
  EXPECT_EQ(events_named(path, "COMMIT")[2].size(), 27 / 4);
  EXPECT_EQ(events_named(path, "RECOVERY")[2].size(), 1);

  // On one axis, a round's syncs lie near halayrun's mark, and not hours from it.
  const double formed = events_named(path, "ROUND")[999'998].at(1).at("ts");
  for (auto& [worker, syncs] : events_named(path, "SYNC")) {
    EXPECT_GT(end_of(syncs.back()), 0) << worker;
    EXPECT_NEAR(end_of(syncs.back()), formed, 60e6) << worker;
  }

  const Json report = report_on({path});
  const Json& elastic = report.at("elastic");
  ASSERT_EQ(elastic["changes"].size(), 1) << elastic;
  const Json& change = elastic["changes"][0];
  EXPECT_EQ(change["left"], Json::array({0}));
  EXPECT_EQ(change["came"], Json::array({3}));
  EXPECT_EQ(change["steps_rolled_back"], 2);
  EXPECT_TRUE(mentions(change["cause"].get<std::string>(), {"rank 0", "signal 9"}));
  EXPECT_GT(elastic["time"]["rolled_back_ms"], 0);
  EXPECT_GT(elastic["time"]["waiting_ms"], 0);
  EXPECT_EQ(report["ranks"], 3);
  EXPECT_EQ(report["filtered"], Json::array());
  EXPECT_FALSE(findings_of(report).contains("failed"));
  EXPECT_FALSE(findings_of(report).contains("unfinished"));
}

TEST(ElasticTimeline, NamesAStragglerWhoseRankHasChanged) {
  Job job(
      traced_job({"--min-np", "2", "--max-np", "3", "--timeline", "t.json"},
                 {"--epochs", "1", "--samples", "90", "--slow", "2", "--fault", "0:step:1:term"}));
  ASSERT_TRUE(succeeds(job));
  Trace checked(job.folder() / "t.json");
  const Json report = report_on({job.folder() / "t.json"});
  EXPECT_EQ(report["straggler"], 1) << report;
  EXPECT_EQ(report["elastic"]["workers"][1], 2);
  EXPECT_EQ(report["elastic"]["time"]["rolled_back_ms"], 0);
  EXPECT_EQ(report["elastic"]["changes"].at(0)["cause"], "rank 0 (localhost) left on SIGTERM");
  Job text(report_command({job.folder() / "t.json", "--html", "page.html"}));
  EXPECT_TRUE(succeeds(text, {"useful steps", "3 -> 2 ranks in round 2: worker 0 left", "SIGTERM).",
                              "that rank is worker 2"}));
  EXPECT_TRUE(mentions(read_file(text.folder() / "page.html"), {"useful steps", "worker 0 left"}));
}

TEST(ElasticTimeline, OfAProgramIsNotReplacedByLaterRounds) {
  Job job(traced_job({"--min-np", "3"}, {"--window", "w.json", "--fault", "0:step:10:kill"}));
  ASSERT_TRUE(succeeds(job));
  const std::string path = job.folder() / "w.json";
  Trace trace(path);
  EXPECT_EQ(trace.stages[1]["STEP"], 27);
  EXPECT_EQ(trace.stages[3]["STEP"], 17);
  EXPECT_EQ(trace.endings[3], "stop");
  const double formed = events_named(path, "ROUND")[999'998].at(1).at("ts");
  for (const int worker : {1, 2, 3}) {
    EXPECT_LT(events_named(path, "WAIT_FOR_ROUND")[worker].back()["ts"], formed);
    EXPECT_GT(events_named(path, "SYNC")[worker].back()["ts"], formed);
  }
  EXPECT_EQ(report_on({path})["elastic"]["changes"].size(), 1);
}

TEST(ElasticTimeline, KeepsItsAccountsWhenItIsFull) {
  Job job(traced_job({"--min-np", "3", "--timeline", "t.json"},
                     {"--epochs", "20", "--step-ms", "2", "--fault", "1:step:150:kill"}),
          {"HALAY_TIMELINE_MAX_BYTES=100000"});
  ASSERT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("the timeline is full"), 1);
  EXPECT_LT(std::filesystem::file_size(job.folder() / "t.json"), 110'000);
  const Json report = report_on({job.folder() / "t.json"});
  EXPECT_GT(report["dropped_events"], 0);
  EXPECT_GE(report["elastic"]["time"]["useful_ms"], 180 * 2);
  EXPECT_EQ(report["elastic"]["changes"].at(0)["left"], Json::array({1}));
}

TEST(ElasticTimeline, ShowsThatTheJobHasFailed) {
  Job job(traced_job({"--min-np", "2", "--reset-limit", "0", "--timeline", "t.json"},
                     {"--fault", "1:step:5:kill"}));
  ASSERT_NE(job.status(), 0);
  const Json finding = report_on({job.folder() / "t.json"})["findings"].at(0);
  EXPECT_EQ(finding["id"], "failed");
  EXPECT_TRUE(mentions(finding["evidence"].get<std::string>(), {"--reset-limit"}));
}

TEST(ElasticTimeline, ThatCannotBeWrittenEndsTheJob) {
  Job job(traced_job({"--min-np", "2", "--timeline", "/nowhere/t.json"}, {}));
  EXPECT_NE(job.status(), 0);
  EXPECT_TRUE(mentions(job.output(), {"halayrun cannot write the timeline \"/nowhere/t.json\""}));
}

// Round 2 fails in its sync, and worker 0 has died after a commit that no survivor has.
TEST(ElasticReport, CountsEachMomentOnce) {
  std::string text = R"([{"ph":"M","name":"process_name","pid":999999,"args":{"halay_format":2}})";
  const auto add = [&](int pid, const char* name, int ms, const std::string& args) {
    text += concat(R"(,{"ph":"i","cat":"elastic","name":")", name, R"(","pid":)", pid, R"(,"ts":)",
                   ms * 1000, R"(,"args":{)", args, "}}");
  };
  const auto account = [](int from, int kept, int sync, int commit, int commits) {
    return concat(R"("from_us":)", from, R"(000,"kept_us":)", kept, R"(000,"sync_us":)", sync,
                  R"(000,"commit_us":)", commit, R"(000,"commits":)", commits);
  };
  add(999'999, "ROUND", 0, R"("round":1,"workers":[0,1,2])");
  add(1, "ROUND_BEGIN", 0, R"("round":1,"rank":0,"ranks":3)");
  add(2, "ROUND_BEGIN", 0, R"("round":1,"rank":1,"ranks":3)");
  add(1, "COMMIT", 590, account(100, 590, 10, 25, 5));
  add(2, "ROUND_END", 600, account(100, 500, 10, 20, 4) + R"(,"reason":"error")");
  add(999'999, "ROUND", 610, R"("round":2,"workers":[1,2],"cause":"first")");
  add(2, "ROUND_BEGIN", 620, R"("round":2,"rank":0,"ranks":2,"waited_us":5000)");
  add(2, "ROUND_END", 630, R"("reason":"error")");
  add(999'999, "ROUND", 780, R"("round":3,"workers":[1,3],"cause":"second",
      "departures":"rank 1 (b) left on SIGTERM")");
  add(2, "ROUND_BEGIN", 800, R"("round":3,"rank":0,"ranks":2,"waited_us":145000)");
  add(4, "ROUND_BEGIN", 800, R"("round":3,"rank":1,"ranks":2,"waited_us":160000)");
  add(2, "ROUND_END", 1500, account(800, 1100, 30, 10, 2) + R"(,"reason":"shutdown")");
  const Scratch folder;
  const Json report = report_on({folder.write("t.json", text + ']')});
  EXPECT_EQ(report["elastic"]["time"], Json::parse(R"({"total_ms":1000,"useful_ms":630,
      "committing_ms":30,"rolled_back_ms":100,"recovering_ms":50,"waiting_ms":150,"syncing_ms":40})"));
  EXPECT_EQ(report["elastic"]["useful_share"], 0.63);
  EXPECT_EQ(report["elastic"]["changes"], Json::parse(R"([{"at_ms":600,"round":3,"ranks_before":3,
      "ranks":2,"left":[0,2],"came":[3],"cause":"first; rank 1 (b) left on SIGTERM",
      "lost_ms":330,"steps_rolled_back":0}])"));
  EXPECT_EQ(findings_of(report), Ids{"unfinished"});
}

}  // namespace
}  // namespace halay::test
