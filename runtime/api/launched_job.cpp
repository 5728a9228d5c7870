#include "runtime/api/launched_job.h"

#include <halay/rounds.h>

#include <utility>

#include "runtime/api/worker.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/log.h"
#include "runtime/core/process.h"
#include "runtime/core/settings_table.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/health/job_wait.h"
#include "runtime/health/signals.h"
#include "runtime/job/announced_store.h"
#include "runtime/job/direct_job.h"
#include "runtime/job/job_end.h"
#include "runtime/job/launcher_choice.h"
#include "runtime/job/startup.h"
#include "runtime/tracing/worker_timeline.h"
#include "runtime/transport/mpi/job.h"
#include "runtime/transport/store/store_job.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/environment.h"
#include "support/text.h"
#include "support/thread.h"

namespace halay {
namespace {

// A script may use both hvd.init() and a process group, and only one runtime can write the file of
// the settings. The later one becomes its guest. Returns the guest's recorder, or null.
std::shared_ptr<timeline::Recorder> share_timeline(Membership& membership, Bootstrap& ranks) {
  if (elastic::is_elastic_job()) {
    // halayrun writes the file, which another runtime of this process must not replace.
    membership.is_guest = !membership.is_elastic && !membership.settings.timeline.empty();
    WorkerTimeline* worker = WorkerTimeline::instance();
    const bool is_member = membership.is_elastic && !membership.likely_place;
    return is_member && worker != nullptr ? worker->recorder() : nullptr;
  }
  if (membership.settings.timeline.empty()) return nullptr;
  std::shared_ptr<Engine> writer;
  for (const std::shared_ptr<Engine>& engine : live_engines()) {
    const Membership& other = engine->membership();
    if (other.is_guest || other.settings.timeline != membership.settings.timeline) continue;
    if (engine->queue().is_open()) {
      writer = engine;
    } else {
      engine->shutdown();  // It has left, and may still be waiting to close the file.
    }
  }
  membership.is_guest = any_rank(ranks, writer != nullptr);
  return writer && writer->membership().place.rank == membership.place.rank ? writer->recorder()
                                                                            : nullptr;
}

// Such a process would be taken for the rank itself, and wait for ever for the others.
std::shared_ptr<Engine> start_in_child_of_rank(int rank, const Members& members,
                                               const std::optional<Settings>& given) {
  const std::string who = concat("this process was started by rank ", rank);
  if (members != Members{})
    throw Error(ErrorCode::InvalidUsage, who + ", and only the rank itself can join other ranks");
  Settings settings = given ? *given : settings_at_start();
  if (!given) settings.timeline.clear();  // That file is the job's.
  log(settings.log_level, LogLevel::Warning,
      who + " and is no part of its job, so init() makes it rank 0 of a job of 1.");
  return start_on(std::nullopt, settings);
}

// MPI's calls for a start cannot be given up, so they run on a thread that can be left behind.
struct Start {
  Members members;
  CallMark mark{"init()"};
  std::optional<Task<std::shared_ptr<Engine>>> task;

  std::mutex mutex;  // Guards the next.
  std::string awaited;
};

std::shared_ptr<Start> begin_start(const Members& members,
                                   const std::optional<Settings>& settings) {
  auto start = std::make_shared<Start>(members);
  count_start(1);
  start->task.emplace("halay-init", [start, settings] {
    const std::unique_ptr<Start, void (*)(Start*)> counted(start.get(),
                                                           [](Start*) { count_start(-1); });
    const auto note = [&](const std::string& awaited) {
      const std::scoped_lock lock(start->mutex);
      start->awaited = awaited;
    };
    try {
      return start_on(mpi::connect(start->members, before_finalize, note), settings);
    } catch (const Error&) {
      watch_for_exit();  // MPI may have started.
      throw;
    }
  });
  return start;
}

// Open MPI changes the environment early in its start. Until then the program's own code, which may
// read it, must not run: neither a handler for Ctrl-C, nor what follows an error.
constexpr Duration kUndisturbedStart = std::chrono::seconds(1);

std::shared_ptr<Engine> join_mpi_job(const Members& members,
                                     const std::optional<Settings>& settings) {
  static auto& unfinished = *new std::shared_ptr<Start>;  // Given up by an earlier call.
  if (!unfinished || mpi::is_finalized()) mpi::prepare(members);
  if (unfinished && unfinished->members != members) {
    throw Error(ErrorCode::InvalidUsage,
                "init_among: an earlier call with other members still waits inside MPI, and cannot "
                "be taken back");
  }
  // A supervisor knows nothing of members, and so cannot tell who is missing.
  const bool is_among_all = members == Members{};
  tell_launcher(is_among_all ? "init" : "ready");
  if (!unfinished) {
    unfinished = begin_start(members, settings);
    unfinished->task->is_done(kUndisturbedStart);
  }
  Start& start = *unfinished;
  const auto is_done = [&](Duration limit) { return start.task->is_done(limit); };
  const auto awaited = [&] {
    const std::scoped_lock reading(start.mutex);
    return start.awaited;
  };
  wait_for_job({.call = "init()",
                .is_done = is_done,
                .watches_the_time = !is_among_all || !is_supervised(),
                .awaited = awaited},
               limits_for_start(settings));
  const std::shared_ptr<Start> finished = std::move(unfinished);
  tell_launcher(mpi::is_running() ? "ready" : "unready");
  return finished->task->take();
}

// Halay's ops are right then, but those that the program gives MPI itself are not.
void warn_of_own_mpi(const Membership& membership) {
  static bool has_warned = false;
  if (membership.place.rank != 0 || membership.place.size == 1 || !mpi::is_running()) return;
  if (std::exchange(has_warned, true)) return;
  log(membership.settings.log_level, LogLevel::Warning,
      "the program has started MPI, but halayrun has started this job without it, so each rank is "
      "alone in its MPI_COMM_WORLD. Use halayrun --mpi.");
}

std::shared_ptr<Engine> join_direct_job(const Members& members,
                                        const std::optional<Settings>& settings) {
  const auto tell_stage = [] {
    tell_launcher(direct::has_joined() ? "ready" : "unready");
    count_start(-1);
  };
  count_start(1);
  tell_launcher(members == Members{} ? "init" : "ready");
  try {
    std::shared_ptr<Engine> engine =
        start_on(direct::connect(members, limits_for_start(settings)), settings);
    warn_of_own_mpi(engine->membership());
    tell_stage();
    return engine;
  } catch (...) {
    tell_stage();
    throw;
  }
}

std::shared_ptr<Engine> join_launched_job(const Members& members,
                                          const std::optional<Settings>& settings) {
  require_generation(0);
  if (detect_job()) {
    if (is_started_by_a_rank())
      return start_in_child_of_rank(launched_rank().value_or(0), members, settings);
    claim_rank();
  } else if (const auto forgotten = find_forgotten_rank(); forgotten && !members.communicator) {
    if (!forgotten->is_this_process)
      return start_in_child_of_rank(forgotten->rank, members, settings);
    throw Error(
        ErrorCode::InvalidSetting,
        concat("halayrun has started this process as rank ", forgotten->rank, " of ",
               forgotten->size, ", but its environment has been emptied, so it would train alone.",
               kNewLine, "Start the program without `env -i` or the like."));
  }
  if (elastic::is_elastic_job()) return elastic::Worker::get().start_engine();
  try {
    return is_in_direct_job() ? join_direct_job(members, settings)
                              : join_mpi_job(members, settings);
  } catch (const Error& error) {
    tell_launcher("error", error.reason());
    throw;
  }
}

// A child of a rank can join only a job for which it has set the variables anew.
std::shared_ptr<Engine> join_announced_job(const AnnouncedJob& job,
                                           const std::optional<Settings>& settings) {
  if (is_started_by_a_rank(job.identity)) {
    require_generation(0);
    return start_in_child_of_rank(job.rank, {}, settings);
  }
  claim_rank(job.identity);
  if (job.size == 1) return start_on(std::nullopt, settings);
  const Settings limits = limits_for_start(settings);
  return start_on(store::connect(open_announced_store(job, limits), limits), settings);
}

void check_rendezvous(const Rendezvous& rendezvous) {
  if (!rendezvous.store) throw Error(ErrorCode::InvalidArgument, "the rendezvous has no store");
  if (rendezvous.rank < 0 || rendezvous.rank >= rendezvous.size) {
    throw Error(ErrorCode::InvalidArgument,
                concat("there is no rank ", rendezvous.rank, " in a job of ", rendezvous.size));
  }
}

struct StartLock : std::mutex {};

}  // namespace

std::shared_ptr<Engine> start_on(std::optional<JobConnection> job,
                                 const std::optional<Settings>& settings,
                                 const std::function<void(Membership&)>& adjust) {
  if (!job) job = std::move(threads::connect(1).front());
  watch_for_exit();
  listen_for_inquiries();
  Membership membership = agree_on_membership(*job, settings);
  if (adjust) adjust(membership);
  std::shared_ptr<timeline::Recorder> recorder = share_timeline(membership, *job->bootstrap);
  return keep_until_end(
      std::make_unique<Engine>(job->transport, std::move(membership), std::move(recorder)));
}

Settings limits_for_start(const std::optional<Settings>& given) try {
  return given ? *given : settings_at_start();
} catch (const Error&) {
  return {};
}

std::shared_ptr<Engine> start_engine(const Rendezvous& rendezvous,
                                     const std::optional<Settings>& settings) {
  check_rendezvous(rendezvous);
  report_uncaught_errors();
  std::string launched_job;
  {
    const std::scoped_lock lock(of_this_process<StartLock>());
    copy_environment();
    if (!rendezvous.is_separate && !elastic::is_elastic_job())
      launched_job = name_launched_job(rendezvous.rank, rendezvous.size);
    const std::optional<AnnouncedJob> announced = find_announced_job();
    if (announced && !is_started_by_a_rank(announced->identity)) claim_rank(announced->identity);
  }
  std::optional<JobConnection> job =
      store::connect(rendezvous, limits_for_start(settings), launched_job);
  if (rendezvous.is_separate && elastic::is_elastic_job()) tell_launcher("grouped");
  if (job) return start_on(std::move(job), settings);
  const std::scoped_lock lock(of_this_process<StartLock>());
  return join_launched_job({}, settings);
}

std::shared_ptr<Engine> start_engine(const Members& members,
                                     const std::optional<Settings>& settings) {
  report_uncaught_errors();
  const std::scoped_lock lock(of_this_process<StartLock>());
  copy_environment();
  const std::optional<AnnouncedJob> announced = find_announced_job();
  if (!announced || elastic::is_elastic_job()) return join_launched_job(members, settings);
  if (members == Members{}) return join_announced_job(*announced, settings);
  // MPI may have been started by the application, with ranks of its own.
  if (mpi::is_running()) return join_launched_job(members, settings);
  throw Error(
      ErrorCode::InvalidUsage,
      "init_among: members are ranks of MPI, but WORLD_SIZE and RANK announce a job without "
      "it. Call init() on all ranks, and add a process set.");
}

}  // namespace halay
