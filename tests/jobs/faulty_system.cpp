// For LD_PRELOAD: a host whose clock is off, whose disk is stuck or fills up, that hides its
// cores, or whose environment is slow to change.
//   FAULTY_SETENV=slow  setenv takes 0.3 s. Halay's getenv aborts meanwhile, and on its own threads
//   FAULTY_CORES=hidden the system does not tell where a process may run
//   FAULTY_CORES=many   Halay is told that it may run on 16 cores
//   FAULTY_CLOCK=n    the steady clock is n hours ahead, and gains n times 5%
//   FAULTY_DISK=full  no file grows past 20,000 bytes
//   FAULTY_DISK=stuck after a trace's first bytes, writes wait until there is a file "unstuck"

#include <dlfcn.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <string_view>

namespace {

constexpr std::int64_t kSecond = 1'000'000'000;

std::atomic<int> changes_in_progress = 0;

// A library may call getenv before this one's constructors have run.
const char* real_getenv(const char* name) {
  static const auto real = reinterpret_cast<decltype(&getenv)>(dlsym(RTLD_NEXT, "getenv"));
  return real(name);
}

std::string_view setting(const char* name) {
  const char* value = real_getenv(name);
  return value != nullptr ? value : "";
}

bool is_halays_code(const void* address) {
  Dl_info place{};
  return dladdr(address, &place) != 0 &&
         std::string_view(place.dli_fname).find("/libhalay") != std::string_view::npos;
}

bool is_halays_thread() {
  std::array<char, 16> name{};
  prctl(PR_GET_NAME, name.data());
  return std::string_view(name.data()).starts_with("halay");
}

}  // namespace

extern "C" char* getenv(const char* name) {
  if (setting("FAULTY_SETENV") == "slow" && is_halays_code(__builtin_return_address(0)) &&
      (changes_in_progress > 0 || is_halays_thread())) {
    dprintf(STDERR_FILENO, "getenv(%s) races with setenv\n", name);
    std::abort();
  }
  return const_cast<char*>(real_getenv(name));
}

extern "C" int setenv(const char* name, const char* value, int replace) {
  const auto real = reinterpret_cast<decltype(&setenv)>(dlsym(RTLD_NEXT, __func__));
  ++changes_in_progress;
  if (setting("FAULTY_SETENV") == "slow") usleep(300'000);
  const int result = real(name, value, replace);
  --changes_in_progress;
  return result;
}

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
  if (setting("FAULTY_CORES") == "many" && is_halays_code(__builtin_return_address(0))) {
    CPU_ZERO_S(cpusetsize, cpuset);
    for (int cpu = 0; cpu < 16; ++cpu) CPU_SET_S(cpu, cpusetsize, cpuset);
    return 0;
  }
  const auto real = reinterpret_cast<decltype(&sched_getaffinity)>(dlsym(RTLD_NEXT, __func__));
  return real(pid, cpusetsize, cpuset);
}
