#include <halay/runtime.h>

#include <algorithm>

#include "benchmarks/reports.h"

namespace bench {
namespace {

struct Variant {
  std::string label;
  halay::Settings settings;
};

// Each changes one setting.
std::vector<Variant> variants_of(const halay::Settings& base) {
  std::vector<Variant> variants;
  const auto add = [&](std::string label) -> halay::Settings& {
    return variants.emplace_back(std::move(label), base).settings;
  };
  for (const std::size_t kib : {16, 32, 64, 128, 256, 512, 1024, 4096}) {
    add("CHUNK_BYTES=" + std::to_string(kib << 10)).chunk_bytes = kib << 10;
  }
  for (const std::size_t mib : {0, 1, 8, 256}) {
    add("FUSION_THRESHOLD=" + std::to_string(mib << 20)).fusion_threshold = mib << 20;
  }
  add("CACHE_CAPACITY=0").cache_capacity = 0;
  add("CPU_OPERATIONS=mpi").cpu_operations = halay::CpuOperations::Mpi;
  add("SIMD=baseline").simd = halay::Simd::Baseline;
  return variants;
}

std::function<double()> under(const halay::Settings& settings, const Workload& workload) {
  return [&] {
    halay::shutdown();
    halay::init(settings);
    return measure(workload);
  };
}

}  // namespace

void tuning(const std::vector<Workload>& workloads) {
  const halay::Settings base = halay::Settings::from_environment();
  const std::vector<Variant> variants = variants_of(base);
  print(
      "Each workload runs under %zu other settings. The best is then measured again, in turns "
      "with the\ndefaults, since the least of many timings is partly luck.\n\n"
      "%-12s %12s %12s %16s   %s\n",
      variants.size(), "workload", "defaults", "best other", "defaults / best", "that setting");
  for (const Workload& workload : workloads) {
    std::vector<std::function<double()>> measures;
    measures.reserve(variants.size());
    for (const Variant& variant : variants) measures.push_back(under(variant.settings, workload));
    const std::vector<double> figures = in_turns(measures, 3);
    const Variant& best = variants[std::ranges::min_element(figures) - figures.begin()];
    const auto again = in_turns({under(base, workload), under(best.settings, workload)}, 7);
    print("%-12s %12.2f %12.2f %16.2f   HALAY_%s\n", workload.name.c_str(), again[0], again[1],
          again[0] / again[1], best.label.c_str());
  }
}

}  // namespace bench
