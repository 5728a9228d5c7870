#pragma once

// The steps that elastic::run is made of, for the layers that offer it. They act on the
// process-wide runtime. A job that is not elastic has one round, which never changes and never
// recovers.
//
//   if (!enter()) exit
//   loop:
//     try:                  sync; save; note_resumed(); train; finish(); return
//     on a change of hosts: nothing, since the state has just been saved
//     if is_recoverable():  abandon(); restore
//     if (!rejoin()) exit
//     the reset callbacks
//
//   commit:  changes = vote(); save; note_commit(); if (changes) throw

#include <halay/error.h>

#include <cstdint>
#include <string>

namespace halay::elastic {

/// Whether halayrun has started this process as a worker of an elastic job.
bool is_elastic_job();

/// Counts from 1. It is 0 on standby: a worker that starts while the others train gets from init()
/// only the place that it is likely to have, and its ops are refused until enter().
int current_round();

/// Takes a worker on standby into the job, which waits for the others' next vote. Does nothing on
/// any other. False if the job has no use for this worker, which is then to exit with 0.
bool enter();

/// For a newcomer that leaves a call of run() at once, since the others are in a later one. Its ops
/// are refused until its next enter(), as they would have no partners.
void skip_call();

struct Changes {
  bool any = false;
  bool only_removals = false;
  std::uint64_t marks = 0;  ///< The OR of those that the ranks have given to vote().
};

/// A collective. Waits until all of this rank's ops have ended well, on the device too, so that
/// what is saved next holds no result of an aborted op. All ranks get the same answer.
Changes vote(std::uint64_t marks = 0);

/// The state has been saved after this round's sync, so this worker can pass it on.
void note_resumed();

/// The state has been saved after a vote.
void note_commit();

/// That of the last save that those two have noted. It is the same on all ranks that have made that
/// save, and no other save has it. Empty in a job that is not elastic.
std::string name_of_last_commit();

/// Returns once the training function has returned on all members. Either it returns on all that
/// live, or it throws a recoverable error on all of them.
void finish();

/// Whether another round can cure this error. Never in a job that is not elastic.
bool is_recoverable(const Error& error);

/// Ends a failed round at once, and waits for no other rank. Afterwards no op writes to a tensor
/// any more, so the state can be restored. `reason` goes to halayrun with the next rejoin().
void abandon(const std::string& reason);

/// Leaves the round, in order unless it has been abandoned, and starts the runtime among the
/// members of the next. It tries again if that round fails as it forms. False as for enter().
/// Throws an error that is not recoverable if the job is over.
bool rejoin();

}  // namespace halay::elastic
