#pragma once

#include "launcher/base/strings.h"

namespace halay::launcher {

/// A rank of Open MPI 5 that loses its connection to another aborts the job, and mpirun then drops
/// the news of what has died. So between hosts, it is told to wait this long before any abort,
/// which it then also does after a crash.
inline constexpr std::chrono::seconds kAbortDelay{3};

/// That delay, as a rank's supervisor sees it.
class AbortDelay {
 public:
  /// For the processes that this one starts, unless the user has chosen a delay.
  void impose();

  /// Takes the line with which MPI begins the delay out of a piece of the rank's standard error,
  /// and returns the report for it.
  std::optional<StringList> take_notice(std::string& text);

 private:
  bool is_imposed_ = false;
  // What MPI's signal handler has printed since the last notice.
  bool has_crashed_ = false;
  std::optional<int> signal_;
};

}  // namespace halay::launcher
