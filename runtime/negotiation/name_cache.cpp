#include "runtime/negotiation/name_cache.h"

namespace halay {
namespace {

// A repeated name stops counting as in use after this many times the capacity in other uses.
// Without that, the names of a model that is gone would keep a new model's out for ever.
constexpr std::uint64_t kPatience = 16;

}  // namespace

NameCache::Slot NameCache::acquire(std::string_view name) {
  if (const auto found = slots_.find(name); found != slots_.end()) {
    acquire(found->second);
    return found->second;
  }
  if (free_.empty()) {
    free_.push_back(static_cast<Slot>(entries_.size()));
    entries_.push_back({.queue = &free_, .position = free_.begin()});
  }
  const Slot slot = free_.back();
  entries_[slot].name = name;
  slots_.emplace(entries_[slot].name, slot);
  acquire(slot);
  return slot;
}

void NameCache::acquire(Slot slot) {
  move(slot, busy_);
}

void NameCache::release(Slot slot, bool reusable) {
  if (!reusable) {
    forget(slot);
    return;
  }
  Entry& entry = entries_[slot];
  move(slot, entry.last_use == 0 ? used_once_ : used_again_);
  entry.last_use = ++uses_;
  if (used_once_.size() + used_again_.size() <= capacity_) return;
  const bool stale = !used_again_.empty() &&
                     uses_ - entries_[used_again_.front()].last_use > kPatience * capacity_;
  forget(stale || used_once_.empty() ? used_again_.front() : used_once_.front());
}

void NameCache::move(Slot slot, Queue& queue) {
  Entry& entry = entries_[slot];
  queue.splice(queue.end(), *entry.queue, entry.position);
  entry.queue = &queue;
}

void NameCache::forget(Slot slot) {
  Entry& entry = entries_[slot];
  slots_.erase(entry.name);
  ++entry.generation;
  entry.last_use = 0;
  move(slot, free_);
}

}  // namespace halay
