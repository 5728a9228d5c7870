// halay-report on traces whose figures are known, as people save and break them.

#include <sys/resource.h>

#include <random>
#include <regex>

#include "support/text.h"
#include "tests/report/report.h"
#include "timeline/record/recorder.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;
using nlohmann::json;
using timeline::Args;

constexpr const char* kOddName = "</script><b>\"\x1b[2J\xc3\xa9";

// In each 100 ms: 10 outside, 20 forward, 40 backward, 25 blocked of which 15 for the other rank,
// and 5 of update. A batch of 4 MB moves for the last 40 ms before the update.
class MadeUpRank {
 public:
  explicit MadeUpRank(int rank) : rank_(rank), recorder_(rank) {
    recorder_.start(origin_, SIZE_MAX / 2,
                    Args()
                        .add("ranks", 2)
                        .add("host", "node")
                        .add("fusion_threshold", 16'000'000)
                        .add("sees_autograd", 1));
  }

  std::string step(const std::string& name = kOddName) {
    const auto from = [&](std::string_view what, int begin, int end) {
      const timeline::Time start = origin_ + steps_ * 100ms;
      return timeline::Interval{what, start + begin * 1ms, start + end * 1ms};
    };
    recorder_.stage(from("OTHER", 0, 10), {});
    recorder_.stage(from("FORWARD", 10, 30), {});
    recorder_.stage(from("BACKWARD", 30, 70), {});
    recorder_.span("tensor", from(name, 50, 95),
                   Args()
                       .add("collective", "allreduce")
                       .add("dtype", "float32")
                       .add("bytes", 3'000'000)
                       .add("batch", steps_),
                   {from("SHM_ALLREDUCE", 55, 95)});
    timeline::List names, sizes;
    names.add(name), names.add("small"), sizes.add(3'000'000), sizes.add(1'000'000);
    recorder_.span("batch", from("FUSED_BATCH", 55, 95),
                   Args()
                       .add("collective", "allreduce")
                       .add("members", 2)
                       .add("bytes", 4'000'000)
                       .add("count", 2)
                       .add("tensors", names)
                       .add("sizes", sizes));
    recorder_.wait(from("BLOCKED", 70, 95), Args()
                                                .add("tensor", name)
                                                .add("bytes", 3'000'000)
                                                .add("last_rank", 1 - rank_)
                                                .add("waiting_us", 15'000));
    recorder_.stage(from("SYNCHRONIZE", 70, 95), {});
    recorder_.stage(from("UPDATE", 95, 100), {});
    recorder_.stage(from("STEP", 0, 100), {});
    ++steps_;
    return recorder_.take();
  }

  std::string end() {
    recorder_.stop("stop");
    return recorder_.take();
  }

 private:
  int rank_;
  timeline::Recorder recorder_;
  timeline::Time origin_ = timeline::Time::clock::now() + 1h;
  int steps_ = 0;
};

std::string made_up_trace(int steps = 6) {
  MadeUpRank first(0), second(1);
  std::string text;
  for (int step = 0; step < steps; ++step) (text += first.step()) += second.step();
  (text += first.end()) += second.end();
  return '[' + text.substr(1) + "\n]\n";
}

class ReportFiles : public testing::Test {
 protected:
  json report_of(const std::string& text) { return report_on({folder.write("t.json", text)}); }

  testing::AssertionResult refuses(const Words& arguments, std::string_view cause, int status = 1) {
    Job job(report_command(arguments));
    if (job.status() == status) return mentions(job.output(), {cause});
    return testing::AssertionFailure() << "status " << job.status() << ": " << job.output();
  }

  const Scratch folder;
  const std::string clean = made_up_trace();
};

TEST_F(ReportFiles, GiveTheFiguresThatWereRecorded) {
  const json report = report_of(clean);
  EXPECT_EQ(report["steps"], 6);
  EXPECT_EQ(report["step"],
            json::parse(R"({"time_ms": 100, "compute_ms": 75, "communication_ms": 10,
      "waiting_ms": 15, "forward_ms": 20, "backward_ms": 40, "update_ms": 5, "other_ms": 10, "moving_ms": 40})"));
  EXPECT_DOUBLE_EQ(report["overlap"], 0.75);
  EXPECT_DOUBLE_EQ(report["bus_bytes_per_second"], 1e8);
  EXPECT_DOUBLE_EQ(report["batches"]["fill"], 0.25);
  EXPECT_EQ(report["tensors"][0], (json{{"name", kOddName},
                                        {"optimizer", nullptr},
                                        {"bytes", 3'000'000},
                                        {"transfer_ms", 30},
                                        {"waiting_ms", 15}}));
  EXPECT_EQ(report["tensors"][1]["transfer_ms"], 10);
  EXPECT_EQ(report.at("straggler"), nullptr);
  EXPECT_EQ(findings_of(report), Ids{});

  Job text(report_command({folder / "t.json"}));
  EXPECT_TRUE(succeeds(text, {"100 ms", "75% of the 40 ms", "100 MB/s", "25% full", "\\x1b[2J"}));
  EXPECT_EQ(text.count("\x1b"), 0);
  EXPECT_LE(text.count("\n"), 24);
}

TEST_F(ReportFiles, GiveTheSameHoweverTheyAreSaved) {
  const json expected = report_of(clean), events = json::parse(clean);
  const std::string crlf = std::regex_replace(clean, std::regex("\n"), "\r\n");
  for (const std::string& text :
       {events.dump(), events.dump(2, ' ', /*ensure_ascii=*/true), events.dump(1, '\t'), crlf,
        "\xef\xbb\xbf" + crlf, "\n\n  " + clean + "\n\n", "{\"traceEvents\": " + clean + "}",
        json{{"meta", {{"traceEvents", {1}}}},
             {"traceEvents", events},
             {"z", json::array({events[9]})}}
            .dump(4)}) {
    EXPECT_EQ(report_of(text), expected) << text.substr(0, 80);
  }
}

TEST_F(ReportFiles, ThatAreCutAnywhereGiveTheirStartAndCanBeMended) {
  std::mt19937 random(6);
  for (int round = 0; round < 24; ++round) {
    const std::string whole = round % 3 == 0 ? "\xef\xbb\xbf{\"traceEvents\":" + clean : clean;
    std::string cut = whole.substr(0, whole.size() / 2 + random() % (whole.size() / 2 - 3));
    if (round % 4 == 0) cut.append(5000, '\0');
    const std::string mended = folder / concat(round, ".json");
    const json report = report_on({folder.write("t.json", cut), "--mend", mended});
    EXPECT_EQ(report["truncated"], true);
    EXPECT_TRUE(mentions(report["notes"].dump(), {"truncated at byte"}));
    EXPECT_EQ(report["step"]["communication_ms"], 10);

    const json saved = json::parse(read_file(mended));
    std::map<std::string, int> phases;
    for (const json& event : saved.is_array() ? saved : saved.at("traceEvents"))
      ++phases[event.at("ph")];
    EXPECT_EQ(phases["b"], phases["e"]);
    EXPECT_EQ(report_on({mended})["steps"], report["steps"]);
  }
}

TEST_F(ReportFiles, ThatCannotBeReadAreRefusedWithTheCause) {
  const auto changed = [&](const char* from, const char* to) {
    return std::regex_replace(clean, std::regex(from), to);
  };
  for (const auto& [text, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "it is empty"},
           {"\xef\xbb\xbf \r\n", "it is empty"},
           {"[\n]\n", "no events"},
           {clean.substr(0, 30), "truncated before"},
           {"{\"traceEv", "truncated before"},
           {"hello, world\n", "stops being JSON at byte 1"},
           {R"({"loss": [1, 2]})", "no list of events"},
           {R"([{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "w"}}])",
            "not Halay's"},
           {"\x1f\x8b\x08", "gunzip"},
           {std::string("\xff\xfe[\0", 4), "UTF-16"},
           {std::string(100'000, '['), "nested more than 64"},
           {R"([{"name": ")" + std::string(9 << 20, 'x'), "8 MiB"},
           {changed("\"halay_format\":1", "\"halay_format\":3"), "the format 3"},
           {changed("\"ranks\":2", "\"ranks\":1e9"), "between 0 and 65535"},
           {changed("\"STEP\",", "\"STEP\"?"), "damaged"}}) {
    EXPECT_TRUE(refuses({folder.write("t.json", text)}, cause));
  }
  EXPECT_TRUE(refuses({folder / "none.json"}, "No such file"));
  EXPECT_TRUE(refuses({folder.path()}, "Is a directory"));
  EXPECT_TRUE(refuses({folder.write("a.json", clean), folder.write("b.json", made_up_trace(1))},
                      "fewer than two steps"));
}

TEST_F(ReportFiles, InAnotherOrderAreRefused) {
  const std::vector<double (*)(const json&)> orders{
      [](const json& event) { return event.value("ts", 0.0); },
      [](const json& event) { return event.value("tid", 0.0); },
      [](const json& event) { return event["ph"] == "M" ? 1.0 : 0.0; }};
  for (const auto order : orders) {
    json events = json::parse(clean);
    std::ranges::stable_sort(events.get_ref<json::array_t&>(), {}, order);
    EXPECT_TRUE(refuses({folder.write("t.json", events.dump())}, "reordered"));
  }
}

TEST_F(ReportFiles, ComeAloneOrInPairs) {
  EXPECT_TRUE(refuses({"--json"}, "one trace or two, not 0", 2));
  EXPECT_TRUE(refuses({"a", "--json", "b", "c"}, "one trace or two, not 3", 2));
  EXPECT_TRUE(refuses({"a", "b", "--mend", "c"}, "--mend takes one trace", 2));
}

TEST_F(ReportFiles, AreNeverOverwritten) {
  const std::string one = folder.write("one.json", clean), two = folder.write("two", clean);
  EXPECT_TRUE(refuses({two, "--html", folder / "./two"}, "cannot be written too", 2));
  EXPECT_TRUE(refuses({"--html", one, two}, "looks like a trace", 2));
  EXPECT_TRUE(refuses({"--html", two, one}, "looks like a trace", 2));
  EXPECT_TRUE(refuses({"--mend", one, two}, "exists already", 2));
  EXPECT_TRUE(refuses({one, "--html", folder / "no/page.html"}, "cannot write"));
  EXPECT_EQ(read_file(one), clean);
  EXPECT_EQ(read_file(two), clean);
}

TEST_F(ReportFiles, WithAnyValuesGiveAReportOrAMessage) {
  std::mt19937 random(7);
  const std::vector<json> values{
      0, -1, 1e300, 1e-300, "text", nullptr, json::array({1, "a"}), json::object(), 3};
  for (int round = 0; round < 40; ++round) {
    json events = json::parse(clean);
    for (int change = 0; change < 60; ++change) {
      json& event = events[random() % events.size()];
      json& object = event.contains("args") && event["args"].is_object() &&
                             !event["args"].empty() && random() % 2 == 0
                         ? event["args"]
                         : event;
      *std::next(object.begin(), static_cast<int>(random() % object.size())) =
          values[random() % values.size()];
    }
    Job job(report_command({folder.write("t.json", events.dump()), "--html", "page.html"}));
    EXPECT_TRUE(job.status() == 0 || job.output().starts_with("halay-report: \"")) << job.output();
    for (const std::string& text : {job.output(), read_file(job.folder() / "page.html")}) {
      EXPECT_FALSE(mentions(text, {"nan"}) || mentions(text, {"inf"})) << text;
    }
  }
}

// Every step has a name of its own, and the file is larger than the memory that is allowed.
TEST_F(ReportFiles, OfAnySizeAreReadInBoundedMemory) {
  const bool full = std::getenv("HALAY_TEST_FULL_SIZE") != nullptr;
  const std::size_t bytes = full ? 1'000'000'000 : 100'000'000;
  int steps = 0;
  {
    std::ofstream out(folder / "t.json");
    MadeUpRank rank(0);
    out << '[' << rank.step().substr(1);
    for (steps = 1; std::cmp_less(static_cast<std::streamoff>(out.tellp()), bytes); ++steps)
      out << rank.step(concat("w.", steps));
    out << ']';
  }
  const json report = report_on({folder / "t.json"});
  EXPECT_EQ(report["steps"], steps);
  EXPECT_EQ(report["step"]["waiting_ms"], 15);
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  EXPECT_LT(usage.ru_maxrss, 80'000);  // In KiB.
}

}  // namespace
}  // namespace halay::test
