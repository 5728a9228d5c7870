#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <string>
#include <string_view>
#include <unordered_map>

namespace halay {

/// Gives names small numbers, and remembers up to `capacity` of them while they are idle.
/// Names that were used only once are forgotten first, so a stream of them cannot push out the
/// names that a training loop uses.
class NameCache {
 public:
  using Slot = std::uint32_t;

  explicit NameCache(std::size_t capacity) : capacity_(capacity) {}

  /// The name's slot, which is now busy: it keeps its name until release().
  Slot acquire(std::string_view name);

  /// The same without a look-up, for a slot whose generation has not changed.
  void acquire(Slot slot);

  /// Makes a busy slot idle, or frees it if the name will not come again.
  void release(Slot slot, bool reusable);

  const std::string& name(Slot slot) const { return entries_[slot].name; }

  /// Changes whenever the slot loses its name. Never 0.
  std::uint64_t generation(Slot slot) const { return entries_[slot].generation; }

  /// How many names are held, busy or idle.
  std::size_t size() const { return slots_.size(); }

 private:
  using Queue = std::list<Slot>;

  struct Entry {
    std::string name{};
    std::uint64_t generation = 1;
    std::uint64_t last_use = 0;  // 0 until the name's first release.
    Queue* queue = nullptr;
    Queue::iterator position{};
  };

  void move(Slot slot, Queue& queue);
  void forget(Slot slot);

  std::size_t capacity_;
  std::uint64_t uses_ = 0;
  std::deque<Entry> entries_;  // A deque, since the keys of slots_ point into it.
  std::unordered_map<std::string_view, Slot> slots_;
  Queue free_, busy_, used_once_, used_again_;  // Oldest first.
};

}  // namespace halay
