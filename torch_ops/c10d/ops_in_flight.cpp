#include "torch_ops/c10d/ops_in_flight.h"

#include <pthread.h>

namespace halay::dist {

// Never destroyed, since groups may be static. The child of a fork has none of its parent's ops.
OpsInFlight& OpsInFlight::get() {
  static OpsInFlight* instance = [] {
    pthread_atfork(nullptr, nullptr, [] { instance = new OpsInFlight; });
    return new OpsInFlight;
  }();
  return *instance;
}

void OpsInFlight::add(const Runtime* group, const std::shared_ptr<Op>& op, const Extents& extents) {
  const std::scoped_lock lock(mutex_);
  if (extents.empty()) entries_.emplace(0, Entry{group, op, {}});
  for (const Extent& extent : extents) {
    entries_.emplace(extent.begin, Entry{group, op, extent});
    longest_ = std::max(longest_, extent.end - extent.begin);
  }
}

// A short list is swept at every call, and a long one when it has doubled, or after as many calls
// as it has entries.
OpsInFlight::Entries OpsInFlight::take_settled() {
  constexpr std::size_t kShort = 32;
  Entries settled;
  if (entries_.size() < next_sweep_ && ++calls_since_sweep_ < entries_.size()) return settled;
  longest_ = calls_since_sweep_ = 0;
  for (auto each = entries_.begin(); each != entries_.end();) {
    const auto entry = each++;
    if (entry->second.op->is_settled()) {
      settled.insert(entries_.extract(entry));
    } else {
      longest_ = std::max(longest_, entry->second.extent.end - entry->first);
    }
  }
  next_sweep_ = entries_.size() < kShort ? 0 : 2 * entries_.size();
  return settled;
}

Ops OpsInFlight::in_conflict_with(const Extents& extents) {
  Entries settled;  // Freed outside the lock.
  const std::scoped_lock lock(mutex_);
  settled = take_settled();
  Ops found;
  for (const Extent& extent : extents) {
    auto each = entries_.lower_bound(extent.begin - std::min(extent.begin, longest_));
    for (; each != entries_.end() && each->first < extent.end; ++each) {
      const Entry& entry = each->second;
      if (entry.extent.conflicts_with(extent) && !entry.op->is_settled()) found.push_back(entry.op);
    }
  }
  return found;
}

Ops OpsInFlight::of_group(const Runtime* group) {
  const std::scoped_lock lock(mutex_);
  Ops found;
  for (const auto& [begin, entry] : entries_) {
    if (entry.group == group && !entry.op->is_settled()) found.push_back(entry.op);
  }
  return found;
}

}  // namespace halay::dist
