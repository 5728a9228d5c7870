#include <halay/runtime.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "benchmarks/reports.h"

namespace bench {

void suite(const std::vector<Workload>& workloads, bool json) {
  auto figures = nlohmann::ordered_json::object();
  for (const Workload& workload : workloads) {
    const double figure = measure(workload);
    const bool trains = std::holds_alternative<Model>(workload.what);
    const double precision = trains ? 1000 : 10;
    figures[workload.name] = std::round(figure * precision) / precision;
    if (json) continue;
    print("%-12s %12.*f %s\n", workload.name.c_str(), trains ? 3 : 1, figure,
          trains ? "x the same step with only a barrier" : "us");
  }
  if (json) print("%s\n", figures.dump().c_str());
}

}  // namespace bench
