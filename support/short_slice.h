#pragma once

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

namespace halay {

/// While it lives, the calling thread asks for the shortest time slice. Since Linux 6.12, such a
/// thread gets its core as soon as it is woken, rather than at the end of another's slice. Its
/// share of the core stays the same. Older kernels ignore the request.
class ShortSlice {
 public:
  explicit ShortSlice(bool is_wanted)
      : is_set_(is_wanted && syscall(SYS_sched_getattr, 0, &before_, sizeof(before_), 0) == 0 &&
                before_.policy == SCHED_OTHER) {
    if (!is_set_) return;
    Attributes brief = before_;
    brief.runtime = 100'000;
    syscall(SYS_sched_setattr, 0, &brief, 0);
  }
  ShortSlice(const ShortSlice&) = delete;
  ShortSlice& operator=(const ShortSlice&) = delete;
  ~ShortSlice() {
    if (is_set_) syscall(SYS_sched_setattr, 0, &before_, 0);
  }

 private:
  // The kernel's sched_attr, which only the newest C libraries declare.
  struct Attributes {
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime, deadline, period;  // In nanoseconds.
  };

  Attributes before_{};
  bool is_set_;
};

}  // namespace halay
