#pragma once

#include <array>

#include "timeline/report/summary/reader.h"

namespace halay::report {

/// The kinds of events of which some have been filtered out of a trace.
struct Filtered {
  bool steps = false, stages = false, waits = false, tensors = false, batches = false;

  bool any() const { return steps || stages || waits || tensors || batches; }
  Filtered& operator|=(const Filtered& other);
};

/// Tells whether the file has all events that one rank recorded, up to its last one.
class FilterCheck {
 public:
  void see(const TraceEvent& event);

  Filtered filtered() const;

  /// False if nothing rules out that waits are missing.
  bool has_all_waits() const;

 private:
  enum Kind { kStages, kWaits, kTensors, kBatches, kKinds };  // As in the argument `recorded`.

  void see_stage(const TraceEvent& event);

  std::array<double, kKinds> seen_{}, recorded_{};
  bool has_counts_ = false;

  // For a trace without counts: steps and spans are numbered, and stages leave no gaps.
  double last_step_ = 0, spans_ = 0, last_span_ = 0, stages_until_ = 0;
  bool skips_steps_ = false, skips_stages_ = false;
};

}  // namespace halay::report
