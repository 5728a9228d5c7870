// For LD_PRELOAD: a host whose clock is off, whose disk is stuck or fills up, or that hides its
// cores.
//   FAULTY_CORES=hidden the system does not tell where a process may run
//   FAULTY_CLOCK=n    the steady clock is n hours ahead, and gains n times 5%
//   FAULTY_DISK=full  no file grows past 20,000 bytes
//   FAULTY_DISK=stuck after a trace's first bytes, writes wait until there is a file "unstuck"

#include <dlfcn.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <string_view>

namespace {

constexpr std::int64_t kSecond = 1'000'000'000;

std::string_view setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

extern "C" int clock_gettime(clockid_t clock, timespec* time) {
  const auto result = static_cast<int>(syscall(SYS_clock_gettime, clock, time));
  static const std::int64_t n =
      setting("FAULTY_CLOCK").empty() ? 0 : setting("FAULTY_CLOCK")[0] - '0';
  if (result != 0 || clock != CLOCK_MONOTONIC) return result;
  std::int64_t now = time->tv_sec * kSecond + time->tv_nsec;
  now += n * (3600 * kSecond + now / 20);
  *time = {now / kSecond, now % kSecond};
  return 0;
}

extern "C" ssize_t pwrite(int fd, const void* buf, size_t n, off_t offset) {
  if (setting("FAULTY_DISK") == "full" && offset + n > 20'000) {
    errno = ENOSPC;
    return -1;
  }
  if (setting("FAULTY_DISK") == "stuck" && offset > 0) {
    while (access("unstuck", F_OK) != 0) usleep(10'000);
  }
  return syscall(SYS_pwrite64, fd, buf, n, offset);
}

extern "C" int sched_getaffinity(pid_t pid, size_t cpusetsize, cpu_set_t* cpuset) {
  if (setting("FAULTY_CORES") == "hidden") {
    errno = EPERM;
    return -1;
  }
  const auto real = reinterpret_cast<decltype(&sched_getaffinity)>(dlsym(RTLD_NEXT, __func__));
  return real(pid, cpusetsize, cpuset);
}
