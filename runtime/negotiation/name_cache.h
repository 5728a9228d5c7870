#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace halay {

/// Gives names small numbers, and remembers up to `capacity` of them while they are idle.
/// Names that were used only once are forgotten first, so a stream of them cannot push out the
/// names that a training loop uses.
class NameCache {
 public:
  using Slot = std::uint32_t;

  /// Where a name was last seen.
  struct Hint {
    Slot slot = 0;
    std::uint64_t generation = 0;
  };

  explicit NameCache(std::size_t capacity) : capacity_(capacity) {}

  /// The name's slot, which is now busy: it keeps its name until release().
  Slot acquire(std::string_view name);

  /// The same, without a look-up if the name is still where this cache last set `hint` to.
  Slot acquire(std::string_view name, Hint& hint);

  /// The name's slot, if it has one.
  std::optional<Slot> find(std::string_view name) const {
    const auto found = slots_.find(name);
    return found == slots_.end() ? std::nullopt : std::optional(found->second);
  }

  /// Makes a busy slot idle, or frees it if the name will not come again.
  void release(Slot slot, bool reusable);

  const std::string& name(Slot slot) const { return names_[slot]; }

  /// Changes whenever the slot loses its name. Never 0.
  std::uint64_t generation(Slot slot) const { return entries_[slot].generation; }

  /// How many names are held, busy or idle.
  std::size_t size() const { return slots_.size(); }

 private:
  static constexpr Slot kNone = ~Slot{0};

  // Idle slots, linked through their entries: a std::list's nodes would cost each op three more
  // cache misses.
  struct Queue {
    Slot oldest = kNone, newest = kNone;
  };

  struct Entry {
    std::uint64_t generation = 1;
    std::uint64_t last_use = 0;          // 0 until the name's first release.
    Queue NameCache::* queue = nullptr;  // Null unless it is idle.
    Slot older = kNone, newer = kNone;
  };

  void enqueue(Slot slot, Queue NameCache::* queue);
  void dequeue(Slot slot);
  void forget(Slot slot);

  std::size_t capacity_;
  std::size_t idle_ = 0;
  std::uint64_t uses_ = 0;
  std::vector<Entry> entries_;
  std::deque<std::string> names_;  // A deque, since the keys of slots_ point into it.
  std::unordered_map<std::string_view, Slot> slots_;
  std::vector<Slot> free_;
  Queue used_once_, used_again_;
};

}  // namespace halay
