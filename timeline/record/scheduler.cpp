#include "timeline/record/scheduler.h"

#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <fstream>
#include <sstream>
#include <utility>

#include "support/cores.h"

namespace halay::timeline {
namespace {

// /proc/stat counts in steps of 10 ms, so a shorter time would show only noise.
constexpr std::chrono::milliseconds kShortestSample{50};
constexpr int kRestPerWork = 200;

Nanoseconds read_cpu_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + Nanoseconds(time.tv_nsec);
}

std::map<std::string, Nanoseconds> read_run_queue_waits(const std::filesystem::path& tasks) {
  std::map<std::string, Nanoseconds> waits;
  std::error_code error;
  for (std::filesystem::directory_iterator task(tasks, error), end; !error && task != end;
       task.increment(error)) {
    std::ifstream in(task->path() / "schedstat");
    std::int64_t ran = 0, waited = 0;
    // A kernel that keeps no such figures may give zeros.
    if (in >> ran >> waited && ran > 0) waits[task->path().filename()] = Nanoseconds(waited);
  }
  return waits;
}

// Interrupts are left out, since the job's own traffic causes them. So are processes with a lower
// priority, which mostly take time that nobody else wants.
std::optional<Nanoseconds> read_busy_time(const std::filesystem::path& stat,
                                          const std::vector<int>& cpus) {
  const bool is_nice = getpriority(PRIO_PROCESS, getpid()) > 0;
  std::ifstream in(stat);
  std::int64_t ticks = 0;
  std::size_t found = 0;
  for (std::string line; std::getline(in, line) && line.starts_with("cpu");) {
    if (line.starts_with("cpu ")) continue;
    std::istringstream fields(line.substr(3));
    int cpu = 0;
    std::int64_t user = 0, nice = 0, system = 0;
    if (!(fields >> cpu >> user >> nice >> system) || !std::ranges::binary_search(cpus, cpu))
      continue;
    ticks += user + system + (is_nice ? nice : 0);
    ++found;
  }
  if (found != cpus.size()) return std::nullopt;
  return ticks * (Nanoseconds(std::chrono::seconds(1)) / sysconf(_SC_CLK_TCK));
}

}  // namespace

SchedulerSampler::SchedulerSampler(std::filesystem::path proc, Time now)
    : proc_(std::move(proc)), last_(read(now)), next_(now + kShortestSample) {}

SchedulerSampler::Reading SchedulerSampler::read(Time now) const {
  std::vector<int> cpus = allowed_cpus(getpid());
  const std::optional<Nanoseconds> busy = read_busy_time(proc_ / "stat", cpus);
  return {now, std::move(cpus), busy, read_cpu_clock(CLOCK_PROCESS_CPUTIME_ID),
          read_run_queue_waits(proc_ / "self/task")};
}

void SchedulerSampler::sample(Recorder& recorder, Time now) {
  if (now < next_) return;
  const Nanoseconds spent_before = read_cpu_clock(CLOCK_THREAD_CPUTIME_ID);
  const Reading before = std::exchange(last_, read(now));
  const Nanoseconds cost = read_cpu_clock(CLOCK_THREAD_CPUTIME_ID) - spent_before;
  next_ = now + std::max<Nanoseconds>(kShortestSample, kRestPerWork * cost);
  if (last_.cpus != before.cpus) {
    recorder.instant("AFFINITY_CHANGED", {});
    return;
  }
  if (last_.waits.empty() || !last_.busy || !before.busy) return;

  Nanoseconds all{}, longest{};
  for (const auto& [thread, total] : last_.waits) {
    const auto known = before.waits.find(thread);
    const Nanoseconds waited = known == before.waits.end() ? total : total - known->second;
    all += std::max(waited, {});
    longest = std::max(longest, waited);
  }
  const Nanoseconds length = now - before.time;
  const auto percent = [&](Nanoseconds time) { return (100 * time + length / 2) / length; };
  Args series;
  series.add("running", percent(last_.running - before.running));
  series.add("waiting", percent(all)).add("longest_waiting", percent(longest));
  series.add("all_processes", percent(std::max(*last_.busy - *before.busy, {})));
  recorder.counter("CPU_PERCENT", series);
}

}  // namespace halay::timeline
