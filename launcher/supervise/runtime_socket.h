#pragma once

#include <deque>

#include "launcher/base/poller.h"
#include "launcher/base/sockets.h"
#include "launcher/base/strings.h"

namespace halay::launcher {

/// The other end of runtime/core/supervisor_link.h. It talks to one process at a time, and only to
/// `owner` or one of its descendants. The kernel says who has connected.
class RuntimeSocket {
 public:
  /// Puts its name into the environment, as `variable`. Throws Failure.
  RuntimeSocket(const char* variable, pid_t owner);

  void watch(Poller& poller) const;

  /// The notices that have come, each as its kind and its text.
  std::vector<StringList> receive();

  /// The process that has called init(), while it lives. 0 if there is none.
  pid_t process() const;

  /// Tells that process, and any later one, that the job has failed. Only the first call counts.
  void tell_of_failure(const std::string& text);

  /// Sends that process a message, now or in a later receive().
  void send(std::string message);

 private:
  void flush();

  Listener listener_;
  pid_t owner_;
  mutable pid_t process_ = 0;
  Descriptor connection_;
  std::string failure_;
  std::deque<std::string> unsent_;
};

}  // namespace halay::launcher
