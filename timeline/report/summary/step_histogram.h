#pragma once

#include <bitset>
#include <cmath>
#include <map>
#include <vector>

#include "timeline/report/summary/sums.h"

namespace halay::report {

/// Steps fall into bins by their length, four for each doubling. So it can be decided at the end
/// which steps were unusual, in bounded memory.
inline constexpr int kBins = 256;
using Bins = std::bitset<kBins>;

/// No step is that long. It has the costs of those that are known to be a warm-up.
inline constexpr int kWarmUpBin = kBins - 1;

inline int bin_of(double length) {
  return std::min(static_cast<int>(4 * std::log2(std::max(length, 1.0))), kWarmUpBin - 1);
}

/// Some steps of one rank.
struct StepGroup {
  static constexpr std::size_t kMostNumbers = 20;

  Sums sums;
  double count = 0;
  std::vector<double> numbers;  ///< Those of the first steps, rising.

  Sums mean() const { return sums / std::max(count, 1.0); }
};

/// The steps of one rank.
class StepHistogram {
 public:
  void add(double number, const Sums& step) {
    StepGroup& bin = bins_[bin_of(step.time())];
    bin.sums.add(step);
    ++bin.count;
    if (bin.numbers.size() < StepGroup::kMostNumbers) bin.numbers.push_back(number);
  }

  const std::map<int, StepGroup>& bins() const { return bins_; }

  StepGroup in(const Bins& wanted) const {
    StepGroup all;
    for (const auto& [index, bin] : bins_) {
      if (!wanted[index]) continue;
      all.sums.add(bin.sums);
      all.count += bin.count;
      all.numbers.insert(all.numbers.end(), bin.numbers.begin(), bin.numbers.end());
    }
    std::ranges::sort(all.numbers);
    all.numbers.resize(std::min(all.numbers.size(), StepGroup::kMostNumbers));
    return all;
  }

 private:
  std::map<int, StepGroup> bins_;
};

}  // namespace halay::report
