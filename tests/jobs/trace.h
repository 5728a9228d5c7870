#pragma once

#include <nlohmann/json.hpp>

#include <map>
#include <set>

#include "tests/jobs/job.h"

namespace halay::test {

/// A timeline, parsed strictly and checked against what the viewers require.
struct Trace {
  struct Span {
    nlohmann::json args;
    std::vector<std::string> phases{};
    double begin = 0;
    double end = 0;
  };

  explicit Trace(const std::string& path) {
    std::map<std::string, std::vector<nlohmann::json>> open;  // By process and id.
    std::map<std::string, Span> current;
    for (const nlohmann::json& event : nlohmann::json::parse(read_file(path))) {
      const std::string phase = event.at("ph"), name = event.at("name");
      const int rank = event.at("pid").get<int>() - 1;
      if (phase == "M" && name == "process_name") processes[rank] = event.at("args").at("name");
      if (name == "thread_name" && event["args"].contains("uuid"))
        devices[rank] = event["args"]["name"];
      if (name == "EVENTS_DROPPED") dropped[rank] = event.at("args").at("count");
      if (name == "TIMELINE_END") endings[rank] = event.at("args").at("reason");
      if (name == "BYTES_IN_FLIGHT") counters[rank].push_back(event.at("args"));
      if (phase == "X") take_slice(rank, event);
      if (phase != "b" && phase != "e") continue;
      const std::string key = std::to_string(rank) + event.at("id2").dump();
      std::vector<nlohmann::json>& stack = open[key];
      if (!stack.empty()) {
        EXPECT_GE(event.at("ts"), stack.back().at("ts")) << event;
      }
      if (phase == "b") {
        stack.empty() ? void(current[key] = {event.at("args"), {}, event.at("ts")})
                      : current[key].phases.push_back(name);
        stack.push_back(event);
        continue;
      }
      EXPECT_EQ(stack.at(stack.size() - 1).at("name"), name);
      stack.pop_back();
      if (!stack.empty()) continue;
      current[key].end = event.at("ts");
      spans[rank][name].push_back(current[key]);
      open.erase(key);
      current.erase(key);
    }
    EXPECT_TRUE(open.empty()) << "a span never ends";
  }

  std::map<int, std::string> processes;
  std::map<int, std::set<std::string>> slices;
  std::map<int, std::map<std::string, std::vector<Span>>> spans;
  std::map<int, std::string> devices;
  std::map<int, std::map<std::string, std::vector<nlohmann::json>>> device_slices;
  std::map<int, std::map<std::string, int>> stages;
  std::map<int, std::vector<nlohmann::json>> counters;  // Their args.
  std::map<int, int> dropped;
  std::map<int, std::string> endings;

 private:
  void take_slice(int rank, const nlohmann::json& event) {
    const std::string name = event.at("name"), category = event.at("cat");
    const double begin = event.at("ts"), end = begin + event.at("dur").get<double>();
    // Steps lie around the stages, and end with one.
    // An elastic worker's wait lies inside another mark.
    double& until = busy_until_[{event.at("tid"), name == "STEP" || name == "WAIT_FOR_ROUND"}];
    EXPECT_GE(begin + 1e-4, until) << "slices overlap: " << event;
    until = end;
    if (name == "STEP") {
      EXPECT_NEAR(end, (busy_until_[{event.at("tid"), false}]), 1e-4) << event;
    }
    if (category == "gpu") device_slices[rank][name].push_back(event);
    if (category == "engine") slices[rank].insert(name);
    if (category == "training") ++stages[rank][name];
  }

  std::map<std::pair<int, bool>, double> busy_until_;
};

}  // namespace halay::test
