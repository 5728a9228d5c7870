#include "runtime/ipc/doorbell.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <ctime>

namespace halay {

void Doorbell::sleep(Sleeper who, std::uint32_t ticket, Duration limit) {
  const timespec timeout{limit.count() / std::nano::den, limit.count() % std::nano::den};
  syscall(SYS_futex, &rings[who - 1], FUTEX_WAIT, ticket, &timeout, nullptr, 0);
}

void Doorbell::wake(Sleeper who) {
  ++rings[who - 1];
  syscall(SYS_futex, &rings[who - 1], FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace halay
