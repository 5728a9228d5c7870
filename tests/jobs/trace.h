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
    std::map<int, double> thread_time;
    std::map<std::string, std::vector<nlohmann::json>> open;  // By process and id.
    std::map<std::string, Span> current;
    for (const nlohmann::json& event : nlohmann::json::parse(read_file(path))) {
      const std::string phase = event.at("ph"), name = event.at("name");
      const int rank = event.at("pid").get<int>() - 1;
      if (phase == "M" && name == "process_name") processes[rank] = event.at("args").at("name");
      const int thread = event.at("tid");
      const bool on_device = thread != rank + 1;
      if (phase == "M" && on_device) devices[rank] = event.at("args").at("name");
      if (phase == "i") dropped += event.at("args").at("count").get<int>();
      if (phase == "X") {
        EXPECT_GE(event.at("ts").get<double>() + 1e-6, thread_time[thread])
            << "slices overlap: " << event;
        thread_time[thread] = event.at("ts").get<double>() + event.at("dur").get<double>();
        on_device ? device_slices[rank][name].push_back(event) : void(slices[rank].insert(name));
      }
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
  int dropped = 0;
};

}  // namespace halay::test
