#pragma once

#include <halay/runtime.h>

#include <map>
#include <memory>
#include <mutex>

namespace halay::detail {

/// The one object of type `State` that belongs to `runtime`. It is made at the first call, and
/// forgotten once that runtime has shut down. Thread-safe, but `State` must guard its own members.
template <typename State>
std::shared_ptr<State> state_of(const Runtime& runtime) {
  struct Entry {
    // Its id turns -1 at the shutdown. The runtime itself cannot be asked: it may have been
    // destroyed, and another may have its address.
    ProcessSet global_set;
    std::shared_ptr<State> state;
  };
  struct Table {
    std::mutex mutex;
    std::map<const Runtime*, Entry> entries;
  };
  static auto* const table = new Table;  // Never destroyed: optimizers may be static.

  const std::scoped_lock lock(table->mutex);
  std::erase_if(table->entries, [](const auto& each) { return each.second.global_set.id() < 0; });
  Entry& entry = table->entries[&runtime];
  if (!entry.state) entry = {runtime.process_set(0), std::make_shared<State>()};
  return entry.state;
}

}  // namespace halay::detail
