#include <halay/hooks.h>
#include <halay/rounds.h>

#include "runtime/api/instances.h"
#include "runtime/api/worker.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/process.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/elastic/assignments.h"
#include "runtime/engine/engine.h"
#include "runtime/tracing/worker_timeline.h"

namespace halay::elastic {
namespace {

// The words of a vote, which the ranks combine with OR.
enum VoteWord : std::uint8_t { kFlags, kCommitIndex, kMarks, kVoteWords };
constexpr std::uint64_t kWantsChange = 1, kAddsWorkers = 2;

struct VoteRequest {
  Request value{.name = "halay.commit",
                .signature = {.collective = Collective::Barrier},
                .votes = std::vector<std::uint64_t>(kVoteWords)};
};

// A process that a worker has started inherits its variables.
struct IsWorker {
  const bool value = any_is_set({kWorkerVariable}) && is_in_direct_job() && !is_started_by_a_rank();
};

}  // namespace

bool is_elastic_job() {
  return of_this_process<IsWorker>().value;
}

int current_round() {
  return is_elastic_job() ? Worker::get().round() : 1;
}

void skip_call() {
  Instances::newest_engine().queue().set_skipping(true);
}

bool enter() {
  Instances::newest_engine().queue().set_skipping(false);
  if (!is_elastic_job()) return true;
  if (Worker::get().round() == 0) return rejoin();
  WorkerTimeline::note(WorkerTimeline::Step::Entered);
  return true;
}

// A rank whose NCCL is aborted may pass garbage on, which its peers cannot tell. So each waits for
// its device first, and a vote that all have cast shows that none has aborted.
Changes vote(std::uint64_t marks) {
  Instances::newest_engine().wait_for_device();
  if (!is_elastic_job()) return {.marks = marks};
  Worker& worker = Worker::get();
  Request& request = of_this_process<VoteRequest>().value;
  const Assignment assignment = newest_assignment().value_or(Assignment{});
  request.votes[kFlags] = 0;
  if (assignment.wants_change || worker.wants_to_leave()) request.votes[kFlags] |= kWantsChange;
  if (assignment.adds_workers) request.votes[kFlags] |= kAddsWorkers;
  request.votes[kCommitIndex] = worker.commit_index();
  request.votes[kMarks] = marks;
  const Work work = runtime().run(request);
  WorkerTimeline::note(WorkerTimeline::Step::Voted);
  worker.note_vote(static_cast<std::int64_t>(work.tally()[kCommitIndex]));
  // A rank in a join could not follow, so the change waits until it is back.
  const std::uint64_t flags = work.tally()[kFlags];
  const bool any = (flags & kWantsChange) != 0 && work.absent().empty();
  return {.any = any,
          .only_removals = any && (flags & kAddsWorkers) == 0,
          .marks = work.tally()[kMarks]};
}

void note_resumed() {
  if (!is_elastic_job()) return;
  Worker::get().note_commit();
  WorkerTimeline::note(WorkerTimeline::Step::Resumed);
  send_to_launcher("resumed", std::to_string(Worker::get().round()));
}

void note_commit() {
  if (!is_elastic_job()) return;
  Worker::get().note_commit();
  WorkerTimeline::note(WorkerTimeline::Step::Committed);
}

std::string name_of_last_commit() {
  if (!is_elastic_job()) return "";
  const Commit commit = Worker::get().last_commit();
  return std::to_string(commit.round) + '.' + std::to_string(commit.index);
}

void finish() {
  // The training function may have shut the runtime down.
  if (is_initialized()) Instances::newest_engine().wait_for_device();
  if (!is_elastic_job()) return;
  Worker::get().finish();
  WorkerTimeline::note(WorkerTimeline::Step::Finished);
}

bool is_recoverable(const Error& error) {
  return is_elastic_job() && is_failure_of_round(error) && !Worker::get().obstacle();
}

void abandon(const std::string& reason) {
  if (!is_elastic_job())
    throw Error(ErrorCode::InvalidUsage, "only a round of an elastic job can be abandoned");
  Worker::get().abandon(reason);
}

bool rejoin() {
  if (!is_elastic_job())
    throw Error(ErrorCode::InvalidUsage, "a job that is not elastic has only one round");
  std::unique_lock lock = Instances::lock();
  Instances::newest_engine();  // Throws before init().
  if (!Worker::get().rejoin()) return false;
  lock.unlock();
  after_init(runtime());
  return true;
}

}  // namespace halay::elastic
