#include "timeline/report/summary/filter_check.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace halay::report {

Filtered& Filtered::operator|=(const Filtered& other) {
  steps |= other.steps;
  stages |= other.stages;
  waits |= other.waits;
  tensors |= other.tensors;
  batches |= other.batches;
  return *this;
}

void FilterCheck::see(const TraceEvent& event) {
  const Field* counts = event.args.find("recorded");
  if (counts != nullptr && counts->numbers.size() >= kKinds) {
    has_counts_ = true;
    for (int kind = 0; kind < kKinds; ++kind)
      recorded_[kind] = std::max(recorded_[kind], counts->numbers[kind]);
  }
  const std::string_view category = event.own.text("cat");
  if (category == "training") see_stage(event);
  if (category == "blocked" && event.args.find("tensor") != nullptr) ++seen_[kWaits];
  if (event.args.find("duration_us") == nullptr) return;
  if (category == "tensor") ++seen_[kTensors];
  if (category == "batch") ++seen_[kBatches];
  ++spans_;
  // The digits after the 0x are decimal.
  if (const std::string_view id = event.own.text("local"); id.starts_with("0x")) {
    std::uint64_t number = 0;
    std::from_chars(id.data() + 2, id.data() + id.size(), number);
    last_span_ = std::max(last_span_, static_cast<double>(number));
  }
}

void FilterCheck::see_stage(const TraceEvent& event) {
  constexpr double kWidestGap = 0.1;
  ++seen_[kStages];
  const double begin = event.own.number("ts"), end = begin + event.own.number("dur");
  if (event.own.text("name") == "STEP") {
    ++last_step_;
    skips_steps_ |= event.args.number("step", last_step_) != last_step_;
    skips_stages_ |= end > stages_until_ + kWidestGap;
    return;
  }
  const double before = std::exchange(stages_until_, end);
  skips_stages_ |= before > 0 && begin > before + kWidestGap;
}

Filtered FilterCheck::filtered() const {
  if (has_counts_) {
    const auto lacks = [this](Kind kind) { return seen_[kind] < recorded_[kind]; };
    return {skips_steps_, lacks(kStages), lacks(kWaits), lacks(kTensors), lacks(kBatches)};
  }
  const bool lacks_spans = spans_ < last_span_ || (seen_[kWaits] > 1 && seen_[kTensors] == 0);
  return {skips_steps_, skips_steps_ || skips_stages_, false, lacks_spans, lacks_spans};
}

bool FilterCheck::has_all_waits() const {
  if (has_counts_) return !filtered().waits;
  return seen_[kWaits] > 0 && !filtered().any();
}

}  // namespace halay::report
