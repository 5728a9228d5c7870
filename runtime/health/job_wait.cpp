#include "runtime/health/job_wait.h"

#include <halay/error.h>
#include <halay/hooks.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/log.h"
#include "runtime/core/supervisor_link.h"
#include "support/text.h"

namespace halay {
namespace {

struct MissingRanks {
  std::string text;
  bool are_working = false;
  bool is_ours_to_report = true;  // One rank of each host warns.
};

std::string describe_ranks(const std::vector<int>& ranks, const char* one, const char* several) {
  return concat(format_ranks(ranks), ", which ", ranks.size() == 1 ? one : several);
}

MissingRanks find_missing_ranks(const JobWait& wait) {
  if (const std::string text = wait.awaited ? wait.awaited() : ""; !text.empty()) return {text};
  const Job job = detect_job().value_or(Job{});
  const bool is_local = job.size && job.size == job.local_size;
  const std::vector<LocalRank> local = find_local_ranks(wait.call);
  std::vector<int> stopped, late = wait.working ? wait.working() : std::vector<int>(), waiting,
                            ended;
  for (const LocalRank& rank : local) {
    std::erase(late, rank.rank);
    (rank.is_stopped ? stopped : rank.is_in_call ? waiting : late).push_back(rank.rank);
  }
  for (int rank = 0; is_local && !local.empty() && rank < *job.size; ++rank) {
    if (!std::ranges::binary_search(local, rank, {}, &LocalRank::rank)) ended.push_back(rank);
  }

  MissingRanks missing{.text = "ranks on other hosts, or for a connection to them",
                       .are_working = !late.empty(),
                       .is_ours_to_report = waiting.empty() || waiting[0] == launched_rank()};
  if (!stopped.empty()) {
    missing.text = describe_ranks(stopped, "is stopped", "are stopped");
  } else if (!late.empty()) {
    missing.text = describe_ranks(late, "has not called it", "have not called it");
  } else if (!ended.empty()) {
    missing.text = describe_ranks(ended, "has ended", "have ended");
  } else if (is_local) {
    missing.text = "MPI, though no rank is known to be missing";
  }
  return missing;
}

}  // namespace

void wait_for_job(const JobWait& wait, const Settings& settings) {
  using namespace std::chrono_literals;
  using Seconds = std::chrono::duration<double>;
  const bool watches = wait.watches_the_time && !settings.stall_check_disable;
  const auto reached = [&](Seconds age, Seconds limit) {
    return watches && limit > 0s && age >= limit;
  };
  Seconds waited{0}, last_report{0}, last_excuse{0};
  bool has_named_workers = false;
  for (Clock::time_point before = Clock::now(); !wait.is_done(50ms);) {
    if (const auto failure = failure_of_job())
      throw Error(ErrorCode::Aborted, concat(wait.call, " cannot finish: ", *failure));
    if (const InterruptionCheck check = interruption_check()) check();
    // Time in which this process was suspended does not count.
    const Clock::time_point now = Clock::now();
    waited += std::min<Duration>(now - std::exchange(before, now), 2s);
    const bool is_over = reached(waited - last_excuse, settings.stall_shutdown_time);
    if (!is_over && !reached(waited - last_report, settings.stall_check_time)) continue;

    const MissingRanks missing = find_missing_ranks(wait);
    const std::string message = concat(wait.call, " has waited ", std::lround(waited.count()),
                                       " s on ", machine_name(), " for ", missing.text, '.');
    last_report = waited;
    if (wait.is_patient && missing.are_working) {
      last_excuse = waited;
      if (std::exchange(has_named_workers, true)) continue;
    } else if (is_over) {
      throw Error(
          ErrorCode::Timeout,
          concat(message, kNewLine, "Giving up, as HALAY_STALL_SHUTDOWN_TIME_SECONDS has passed."));
    }
    if (missing.is_ours_to_report) log(settings.log_level, LogLevel::Warning, message);
  }
}

}  // namespace halay
