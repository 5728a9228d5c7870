#pragma once

// A run that shares its cores with other tests is not a healthy one, so train() gives traces that
// were recorded on an idle machine with two cores. To record them again, run the tests one by one
// under ./dev run, with HALAY_RECORD_TRACES=1.

#include <deque>
#include <regex>

#include "tests/report/report.h"

namespace halay::test {

class Findings : public testing::Test {
 protected:
  // Runs trainer.cpp, or trainer.py if "python" is among the faults.
  Job& start(int ranks, const Words& faults, Words wrapper = {}) {
    wrapper.insert(wrapper.begin(), {"--timeline", "t.json"});
    if (has(faults, "python")) {
      wrapper.insert(wrapper.end(), {"python", HALAY_SOURCE_DIR "/tests/report/trainer.py"});
    } else {
      wrapper.emplace_back(HALAY_TRAINER);
    }
    wrapper.insert(wrapper.end(), faults.begin(), faults.end());
    return jobs_.emplace_back(on_ranks(ranks, wrapper));
  }

  // These return the trace's path.
  std::string train_now(int ranks, const Words& faults, const Words& wrapper = {}) {
    Job& job = start(ranks, faults, wrapper);
    const bool fails =
        (has(faults, "raises") || has(faults, "stops-early")) && !has(faults, "shares-stop");
    EXPECT_EQ(job.status() != 0, fails) << job.output();
    return job.folder() / "t.json";
  }

  std::string train(int ranks, const Words& faults, const Words& wrapper = {}) {
    std::string recording = std::to_string(ranks);
    for (const std::string& fault : faults) recording += '.' + fault;
    recording += wrapper.empty() ? ".json.gz" : ".wrapped.json.gz";
    if (std::getenv("HALAY_RECORD_TRACES") != nullptr) {
      // Without the events of single chunks, which are many, and which the report does not read.
      Job zip({"sh", "-c", R"(grep -v '"cat":"engine"' "$0" | gzip -9n >"$1")",
               train_now(ranks, faults, wrapper), kTraces + recording});
      EXPECT_TRUE(succeeds(zip));
    }
    return unpack(recording);
  }

  std::string unpack(const std::string& recording) {
    Job& unzip =
        jobs_.emplace_back(Words{"sh", "-c", R"(gzip -d <"$0" >t.json)", kTraces + recording});
    EXPECT_TRUE(succeeds(unzip));
    return unzip.folder() / "t.json";
  }

  // A copy without the events that `unwanted` picks.
  std::string without(const std::string& trace,
                      const std::function<bool(const nlohmann::json&)>& unwanted) {
    nlohmann::json events = nlohmann::json::parse(read_file(trace));
    std::erase_if(events.get_ref<nlohmann::json::array_t&>(), unwanted);
    return folder.write("filtered.json", events.dump());
  }

  // Whether the findings are exactly `ids`, and the text has `words`.
  testing::AssertionResult finds(const Words& traces, const Ids& ids,
                                 std::initializer_list<std::string_view> words = {}) {
    report = report_on(traces);
    Words arguments = traces;
    arguments.insert(arguments.end(), {"--html", folder / "page.html"});
    const std::string printed = Job(report_command(arguments)).output();
    text = std::regex_replace(printed, std::regex("\\s+"), " ");
    page = read_file(folder / "page.html");
    if (findings_of(report) == ids) return mentions(text, words);
    return testing::AssertionFailure() << printed;
  }

  // Whether the text, the page and the JSON are all without `words`.
  testing::AssertionResult never_says(std::string_view words) const {
    for (const std::string& output : {text, page, report.dump()}) {
      if (mentions(output, {words})) return testing::AssertionFailure() << output;
    }
    return testing::AssertionSuccess();
  }

  static constexpr const char* kTraces = HALAY_SOURCE_DIR "/tests/report/traces/";

  const Scratch folder;
  // What the last finds() has got. The text is on one line.
  nlohmann::json report;
  std::string text, page;

 private:
  static bool has(const Words& faults, std::string_view fault) {
    return std::ranges::find(faults, fault) != faults.end();
  }

  std::deque<Job> jobs_;
};

}  // namespace halay::test
