#pragma once

#include <sys/types.h>

#include <string_view>

#include "launcher/base/descriptor.h"

namespace halay::launcher {

/// A child process that tells halayrun if this supervisor is killed. It has a process group of its
/// own, so it survives a SIGKILL to the rank's group.
///
/// Between hosts, mpirun does not report such a death reliably. If another host is still starting
/// its ranks, Open MPI 4.1 forgets which rank has died, and 5 leaves the late ranks running.
class Sentinel {
 public:
  /// The child writes `frames` to the standard error if this process dies while the object lives.
  /// Throws Failure.
  explicit Sentinel(std::string_view frames);
  Sentinel(const Sentinel&) = delete;
  Sentinel& operator=(const Sentinel&) = delete;
  ~Sentinel();

 private:
  Descriptor pipe_;  // Nothing is written to it. The child waits for it to close.
  pid_t pid_ = -1;
};

}  // namespace halay::launcher
