#pragma once

#include <nlohmann/json.hpp>

#include <set>

#include "tests/jobs/job.h"

namespace halay::test {

inline constexpr const char* kReport = HALAY_BIN "/halay-report";

inline Words report_command(Words arguments) {
  arguments.insert(arguments.begin(), kReport);
  return arguments;
}

/// What `halay-report --json` says.
inline nlohmann::json report_on(Words traces) {
  traces.emplace_back("--json");
  Job job(report_command(traces));
  if (job.status() != 0) throw std::runtime_error(job.output());
  return nlohmann::json::parse(job.output());
}

using Ids = std::set<std::string>;

inline Ids findings_of(const nlohmann::json& report) {
  Ids ids;
  for (const nlohmann::json& finding : report.at("findings")) ids.insert(finding.at("id"));
  return ids;
}

}  // namespace halay::test
