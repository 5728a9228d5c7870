#pragma once

#include <cstring>
#include <vector>

#include "runtime/backends/reduce/kernels.h"

namespace halay {

/// Copies that wait to be made inside a reduction's loop. See Operands::side_copies.
class CopyQueue {
 public:
  /// Shorter ones are made at once, since cutting the reduction for them would cost more.
  static constexpr std::size_t kLeastBytes = 2048;

  void push(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (bytes < kLeastBytes) {
      std::memcpy(to, from, bytes);
    } else {
      copies_.push_back({{to, from}, bytes});
    }
  }

  /// The length of the next copy, or 0.
  std::size_t next_bytes() const { return next_ < copies_.size() ? copies_[next_].bytes : 0; }

  /// The first `bytes` of the next copy, which the caller must make.
  SideCopy take(std::size_t bytes) {
    Copy& copy = copies_[next_];
    const SideCopy taken = copy.ends;
    copy = {{taken.to + bytes, taken.from + bytes}, copy.bytes - bytes};
    if (copy.bytes < kLeastBytes) make_next();
    return taken;
  }

  /// Makes all that are left.
  void flush() {
    while (next_ < copies_.size()) make_next();
    copies_.clear();
    next_ = 0;
  }

 private:
  struct Copy {
    SideCopy ends;
    std::size_t bytes;
  };

  void make_next() {
    const Copy& copy = copies_[next_++];
    std::memcpy(copy.ends.to, copy.ends.from, copy.bytes);
  }

  std::vector<Copy> copies_;
  std::size_t next_ = 0;
};

}  // namespace halay
