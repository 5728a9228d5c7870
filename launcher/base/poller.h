#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include "support/clock.h"

namespace halay::launcher {

/// One call of poll().
class Poller {
 public:
  /// A negative `file` is left out.
  void watch(int file, short events = POLLIN) {
    if (file >= 0) files_.push_back({file, events, 0});
  }

  void wait(Duration limit) {
    const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(limit).count();
    poll(files_.data(), files_.size(), static_cast<int>(milliseconds));
    std::erase_if(files_, [](const pollfd& file) { return file.revents == 0; });
    std::ranges::sort(files_, {}, &pollfd::fd);
  }

  /// After wait().
  bool is_ready(int file) const {
    return std::ranges::binary_search(files_, file, {}, &pollfd::fd);
  }

 private:
  std::vector<pollfd> files_;
};

}  // namespace halay::launcher
