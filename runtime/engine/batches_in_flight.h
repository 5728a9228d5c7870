#pragma once

#include <deque>

#include "runtime/engine/backend_set.h"
#include "runtime/tracing/tracer.h"

namespace halay {

/// The batches that back ends are working on, and whose ops they are.
class BatchesInFlight {
 public:
  explicit BatchesInFlight(Tracer& tracer) : tracer_(tracer) {}

  void start(const BackendSet& set, Batch batch, std::vector<OpTensor> tensors);

  /// Lets each back end work, and appends the ops that have got that far. False if none moved.
  bool advance(Operations& completed, Operations& finished);

  bool needs_polling() const;
  bool is_in_lockstep() const;
  bool is_busy(const BackendSet& set) const;

  /// Before an idle set goes.
  void forget(const BackendSet& set);

  struct Abandoned {
    bool had_batches = false;
    bool is_device_stuck = false;
    Operations stuck;    ///< A device may still use their buffers.
    Operations spoiled;  ///< They were complete, but the device never finished them.
  };

  /// After a failure. Nothing may be called afterwards.
  Abandoned abandon();

 private:
  struct Entry {
    Batch batch;
    std::vector<OpTensor> tensors;
  };

  // The batches of one back end, oldest first. The first `completed` are no longer Running.
  struct BackendQueue {
    const BackendSet* set;
    Backend* backend;
    std::deque<Entry> entries{};
    std::size_t completed = 0;
  };

  bool advance(BackendQueue& queue, Operations& completed, Operations& finished);

  Tracer& tracer_;
  std::deque<BackendQueue> queues_;
};

}  // namespace halay
