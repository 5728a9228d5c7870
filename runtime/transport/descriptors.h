#pragma once

#include <poll.h>

#include <span>
#include <utility>

#include "support/clock.h"

namespace halay {

/// An open file, or none.
class OwnedDescriptor {
 public:
  explicit OwnedDescriptor(int number = -1) : number_(number) {}
  OwnedDescriptor(OwnedDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  OwnedDescriptor& operator=(OwnedDescriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~OwnedDescriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_;
};

/// For as long as `socket` is open, the child of a fork gets /dev/null in its place. Otherwise the
/// child would keep the connection open after this process has died, and no peer would notice.
void keep_from_forks(int socket);

/// poll(), with a finer limit. False if nothing is ready.
bool wait_for_descriptors(std::span<pollfd> descriptors, Duration limit);

}  // namespace halay
