#pragma once

#include <map>

#include "torch_ops/c10d/op.h"

namespace halay::dist {

/// The process's collectives that may be unsettled, by the memory that they use. Ops in flight may
/// run in any order, so one that uses another's tensors must start after that. Thread-safe.
class OpsInFlight {
 public:
  static OpsInFlight& get();

  void add(const Runtime* group, const std::shared_ptr<Op>& op, const Extents& extents);

  /// Those of any group that an op with these extents has to wait for.
  Ops in_conflict_with(const Extents& extents);

  Ops of_group(const Runtime* group);

 private:
  struct Entry {
    const Runtime* group;
    std::shared_ptr<Op> op;
    Extent extent;
  };
  using Entries = std::multimap<std::uintptr_t, Entry>;  // By where their extents begin.

  Entries take_settled();

  std::mutex mutex_;  // Guards the rest.
  Entries entries_;
  std::size_t longest_ = 0;     // No extent has more bytes.
  std::size_t next_sweep_ = 0;  // The number of entries at which it is due.
  std::size_t calls_since_sweep_ = 0;
};

}  // namespace halay::dist
