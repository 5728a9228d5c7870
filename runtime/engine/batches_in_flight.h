#pragma once

#include <deque>

#include "runtime/engine/backend_set.h"
#include "runtime/tracing/tracer.h"

namespace halay {

/// The batches that back ends are working on, and whose ops they are.
class BatchesInFlight {
 public:
  explicit BatchesInFlight(Tracer& tracer) : tracer_(tracer) {}

  void start(const BackendSet& fabric, Batch batch, std::vector<Share> shares);

  /// Lets each back end work, and appends the ops that have got that far. False if none moved.
  bool advance(Operations& completed, Operations& finished);

  bool needs_polling() const;
  bool is_in_lockstep() const;
  bool is_busy(const BackendSet& fabric) const;

  /// Before an idle fabric goes.
  void forget(const BackendSet& fabric);

  struct Wreck {
    bool had_batches = false;
    Operations stuck;    ///< A device may still use their buffers.
    Operations spoiled;  ///< They were complete, but the device never finished them.
  };

  /// After a failure. Only the first call knows the ops, and nothing but this may follow.
  Wreck abandon();

 private:
  struct Flight {
    Batch batch;
    std::vector<Share> shares;
  };

  // The batches of one back end, oldest first. The first `completed` are no longer Running.
  struct Route {
    const BackendSet* fabric;
    Backend* backend;
    std::deque<Flight> flights{};
    std::size_t completed = 0;
  };

  bool advance(Route& route, Operations& completed, Operations& finished);

  Tracer& tracer_;
  std::deque<Route> routes_;
  std::uint64_t batches_ = 0;
};

}  // namespace halay
