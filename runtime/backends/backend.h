#pragma once

#include <memory>
#include <string_view>

#include "runtime/collectives/batch.h"
#include "timeline/record/recorder.h"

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

/// Records its own lifetime as one phase of a batch, if that has a recorder.
class Phase {
 public:
  static constexpr std::string_view kPack = "MEMCPY_IN_FUSION_BUFFER";
  static constexpr std::string_view kUnpack = "MEMCPY_OUT_FUSION_BUFFER";

  /// The name for most of the work on a batch within a host.
  static std::string_view in_shared_memory(const Batch& batch) {
    if (!batch.reduces()) return kUnpack;
    return batch.scatters() ? "SHM_REDUCESCATTER" : "SHM_ALLREDUCE";
  }

  Phase(std::string_view name, Batch& batch, bool shown = true) : name_(name), batch_(batch.id) {
    if (batch.recorder == nullptr) return;
    const bool is_first = batch.started == Clock::time_point{};
    if (shown || is_first) begin_ = Clock::now();
    if (is_first) batch.started = begin_;
    if (shown) recorder_ = batch.recorder;
  }
  Phase(const Phase&) = delete;
  Phase& operator=(const Phase&) = delete;
  ~Phase() {
    if (recorder_ != nullptr) recorder_->work({name_, begin_, Clock::now()}, batch_);
  }

 private:
  timeline::Recorder* recorder_ = nullptr;
  std::string_view name_;
  std::uint64_t batch_;
  Clock::time_point begin_;
};

}  // namespace halay
