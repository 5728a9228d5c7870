#include "runtime/negotiation/name_cache.h"

#include <utility>

namespace halay {
namespace {

// A repeated name stops counting as in use after this many times the capacity in other uses.
// Without that, the names of a model that is gone would keep a new model's out for ever.
constexpr std::uint64_t kPatience = 16;

}  // namespace

NameCache::Slot NameCache::acquire(std::string_view name) {
  if (const auto found = slots_.find(name); found != slots_.end()) {
    dequeue(found->second);
    return found->second;
  }
  if (free_.empty()) {
    free_.push_back(static_cast<Slot>(entries_.size()));
    entries_.emplace_back();
    names_.emplace_back();
  }
  const Slot slot = free_.back();
  free_.pop_back();
  slots_.emplace(names_[slot] = name, slot);
  return slot;
}

NameCache::Slot NameCache::acquire(std::string_view name, Hint& hint) {
  if (hint.generation != 0 && hint.generation == generation(hint.slot)) {
    dequeue(hint.slot);
  } else {
    hint.slot = acquire(name);
    hint.generation = generation(hint.slot);
  }
  return hint.slot;
}

void NameCache::release(Slot slot, bool reusable) {
  if (!reusable) {
    forget(slot);
    return;
  }
  Entry& entry = entries_[slot];
  enqueue(slot, entry.last_use == 0 ? &NameCache::used_once_ : &NameCache::used_again_);
  entry.last_use = ++uses_;
  if (idle_ <= capacity_) return;
  const bool stale = used_again_.oldest != kNone &&
                     uses_ - entries_[used_again_.oldest].last_use > kPatience * capacity_;
  forget(stale || used_once_.oldest == kNone ? used_again_.oldest : used_once_.oldest);
}

void NameCache::enqueue(Slot slot, Queue NameCache::* queue) {
  Entry& entry = entries_[slot];
  Queue& ends = this->*queue;
  entry.queue = queue;
  entry.older = std::exchange(ends.newest, slot);
  entry.newer = kNone;
  if (entry.older == kNone) {
    ends.oldest = slot;
  } else {
    entries_[entry.older].newer = slot;
  }
  ++idle_;
}

void NameCache::dequeue(Slot slot) {
  Entry& entry = entries_[slot];
  if (entry.queue == nullptr) return;
  Queue& ends = this->*std::exchange(entry.queue, nullptr);
  if (entry.older == kNone) {
    ends.oldest = entry.newer;
  } else {
    entries_[entry.older].newer = entry.newer;
  }
  if (entry.newer == kNone) {
    ends.newest = entry.older;
  } else {
    entries_[entry.newer].older = entry.older;
  }
  --idle_;
}

void NameCache::forget(Slot slot) {
  dequeue(slot);
  slots_.erase(names_[slot]);
  ++entries_[slot].generation;
  entries_[slot].last_use = 0;
  free_.push_back(slot);
}

}  // namespace halay
