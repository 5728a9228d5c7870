#include <halay/runtime.h>

#include <algorithm>

#include "benchmarks/reports.h"

namespace bench {
namespace {

struct Variant {
  std::string label;
  halay::Settings settings;
  std::optional<std::size_t> overlap_bytes{};
};

// Each changes one setting.
std::vector<Variant> variants_of(const halay::Settings& base, const Workload& workload) {
  std::vector<Variant> variants;
  const auto add = [&](std::string label) -> halay::Settings& {
    return variants.emplace_back(std::move(label), base).settings;
  };
  for (const std::size_t kib : {16, 32, 64, 128, 256, 512, 1024, 4096}) {
    add("HALAY_CHUNK_BYTES=" + std::to_string(kib << 10)).chunk_bytes = kib << 10;
  }
  for (const std::size_t mib : {0, 1, 8, 256}) {
    add("HALAY_FUSION_THRESHOLD=" + std::to_string(mib << 20)).fusion_threshold = mib << 20;
  }
  add("HALAY_CACHE_CAPACITY=0").cache_capacity = 0;
  add("HALAY_CPU_OPERATIONS=mpi").cpu_operations = halay::CpuOperations::Mpi;
  add("HALAY_SIMD=baseline").simd = halay::Simd::Baseline;
  if (std::holds_alternative<Model>(workload.what)) {
    variants.push_back({"overlap_bytes = 0", base, 0});
    variants.push_back({"overlap_bytes = SIZE_MAX", base, SIZE_MAX});
  }
  return variants;
}

std::function<double()> under(const Variant& variant, const Workload& workload) {
  return [&] {
    halay::shutdown();
    halay::init(variant.settings);
    return measure(workload, variant.overlap_bytes);
  };
}

}  // namespace

void tuning(const std::vector<Workload>& workloads) {
  const Variant base{"", halay::Settings::from_environment()};
  print(
      "Each workload runs under other settings, one at a time. The best is then measured again, "
      "in\n"
      "turns with the defaults, since the least of many timings is partly luck.\n\n");
  print("%-12s %12s %12s %16s   %s\n", "workload", "defaults", "best other", "defaults / best",
        "that setting");
  for (const Workload& workload : workloads) {
    const std::vector<Variant> variants = variants_of(base.settings, workload);
    std::vector<std::function<double()>> measures;
    measures.reserve(variants.size());
    for (const Variant& variant : variants) measures.push_back(under(variant, workload));
    const std::vector<double> figures = in_turns(measures, 3);
    const Variant& best = variants[std::ranges::min_element(figures) - figures.begin()];
    const auto again = in_turns({under(base, workload), under(best, workload)}, 7);
    print("%-12s %12.2f %12.2f %16.2f   %s\n", workload.name.c_str(), again[0], again[1],
          again[0] / again[1], best.label.c_str());
  }
}

}  // namespace bench
