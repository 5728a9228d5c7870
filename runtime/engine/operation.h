#pragma once

#include <halay/runtime.h>

#include <atomic>
#include <list>

#include "runtime/fusion/batch.h"
#include "runtime/negotiation/negotiator.h"

namespace halay {

/// One submitted op. The submitter fills it in, and from then on only the engine's driver touches
/// it, until `complete` publishes `error`, `votes` and `done` to the waiter.
struct Operation : Proposal {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t bytes = 0;  ///< Of the output. For an allgather, of one row until it is decided.
  std::function<void*(std::size_t)> allocate;
  std::shared_ptr<void> owner;

  int device_index = 0;
  void* stream = nullptr;
  std::vector<std::shared_ptr<Fence>> ready;
  std::shared_ptr<Fence> done;

  std::atomic<bool> speculative = false;  ///< Until somebody waits for it.
  std::atomic<bool> complete = false;
  /// The name is free once both the engine and the caller have let go of it.
  std::atomic<int> name_holders = 2;
  std::atomic<bool> seen = false;  ///< The caller has let go.

  bool running = false;
  Duration taken{0};                     ///< On the watchdog's clock.
  Clock::time_point submitted, decided;  ///< Only while a timeline is recorded.
  std::list<std::shared_ptr<Operation>>::iterator position;
};

/// Ops move from list to list by splicing, which keeps `position` valid and allocates nothing.
using Operations = std::list<std::shared_ptr<Operation>>;

}  // namespace halay
