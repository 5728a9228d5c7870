#pragma once

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"

namespace halay {

/// The CPU back end of a world of one, where nothing is left but to scale or to copy.
class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(Reducer reducer) : reducer_(reducer, 0, 1) {}

  std::string_view name() const override { return "LOCAL"; }

  void start(Batch& batch) override {
    const Phase phase("LOCAL_COPY", batch);
    const Lane& lane = batch.lanes.front();
    if (batch.reduces() && batch.reduction.is_scaled()) {
      reducer_.run(batch.reduction, lane, {0, lane.bytes}, RangeReducer::Into::Outputs, nullptr);
    } else {
      pass_through(lane, {0, lane.bytes});
    }
    batch.state = Batch::State::Finished;
  }

  bool progress() override { return false; }
  bool needs_polling() const override { return false; }

 private:
  RangeReducer reducer_;
};

}  // namespace halay
