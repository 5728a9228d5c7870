#pragma once

#include <memory>
#include <string_view>

#include "runtime/fusion/batch.h"
#include "timeline/recorder.h"

namespace halay {

/// Moves and reduces batches. No call waits for another rank or for a device, so the engine keeps
/// negotiating and watching while data is in flight. One thread at a time calls it.
class Backend {
 public:
  virtual ~Backend() = default;

  /// How the timeline's activities start: "SHM" gives SHM_ALLREDUCE.
  virtual std::string_view name() const = 0;

  /// Queues a batch, which stays where it is until it has finished. All ranks start the same
  /// batches in the same order, and they finish in that order.
  virtual void start(Batch& batch) = 0;

  /// Does a bounded piece of work and updates the batches' states. False if nothing could be done.
  virtual bool progress() = 0;

  /// True while it waits for something that does not ring this rank's doorbell.
  virtual bool needs_polling() const = 0;

  /// After a failure: stops using the batches' buffers. False if a device that is stuck may still
  /// use them, so that they must never be freed. progress() is not called again.
  virtual bool abandon() { return true; }
};

/// Records its own lifetime as one phase of a batch, if there is a recorder.
class Phase {
 public:
  static constexpr std::string_view kPack = "MEMCPY_IN_FUSION_BUFFER";
  static constexpr std::string_view kUnpack = "MEMCPY_OUT_FUSION_BUFFER";

  Phase(timeline::Recorder* recorder, std::string_view name, Batch& batch)
      : recorder_(recorder), name_(name), batch_id_(static_cast<std::int64_t>(batch.id)) {
    if (recorder == nullptr) return;
    begin_ = Clock::now();
    if (batch.started == Clock::time_point{}) batch.started = begin_;
  }
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase() {
    if (recorder_ == nullptr) return;
    recorder_->slice({name_, begin_, Clock::now()}, timeline::Args().add("batch", batch_id_));
  }

 private:
  timeline::Recorder* recorder_;
  std::string_view name_;
  std::int64_t batch_id_;
  Clock::time_point begin_;
};

}  // namespace halay
