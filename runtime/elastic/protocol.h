#pragma once

// What halayrun and the workers of an elastic job tell each other.
//
// A worker is one process, with a number that is never used again. A round is a list of workers
// that train together, and a worker's rank is its place in that list. Rounds count from 1.
//
// halayrun keeps each worker's Assignment in its store. The members of a round meet through that
// store too, with the same keys in every round. A worker sends these notices besides those of
// runtime/core/supervisor_link.h:
//   init                       it waits for its first Assignment. Until the first round has formed,
//                              that makes it a candidate for it. Later it is put on standby.
//   enlist ROUND C I REASON    it has left ROUND, or standby if that is 0, and waits for the next.
//                              C and I are its Commit. A REASON means that the round has failed.
//   resumed ROUND              it has synced and saved the state, and trains
//   finish ROUND COUNT         its training function has returned, for the COUNTth time in ROUND
//   leaving                    it has got SIGTERM

#include <compare>
#include <cstdint>
#include <string>

#include <nlohmann/json.hpp>

namespace halay::elastic {

/// Holds the worker's number, and marks the job as elastic.
inline constexpr const char* kWorkerVariable = "HALAYRUN_WORKER";

/// A SIGTERM from anybody else asks a worker to leave at the next commit. When the job ends, the
/// supervisor queues that signal with one of these values, which only the runtime's handler heeds.
inline constexpr int kSigtermAsks =
    0x48'41'01;  ///< It only sends "leaving", to show that it is there.
inline constexpr int kSigtermEnds = 0x48'41'02;  ///< The process dies, as it would with no handler.

/// Which saved state a worker holds. The member with the greatest becomes rank 0 of the next round.
/// {0, 0} is none, and {0, 1} is what the first round's rank 0 has started with.
struct Commit {
  int round = 0;
  std::int64_t index = 0;  ///< 1 is the save that follows the round's sync.

  auto operator<=>(const Commit&) const = default;
};

struct Assignment {
  enum class Status : std::uint8_t {
    Standby,    ///< The others train. The place is the one that this worker is likely to get.
    Member,     ///< Of `round`.
    Dismissed,  ///< It is to exit with 0.
    Over,       ///< No round will follow, because of `failure`.
  };

  Status status = Status::Standby;
  int round = 0;
  int rank = 0, size = 0;
  int slot = 0;  ///< On its host. It never changes, and is the worker's local_rank().
  int local_size = 0, cross_rank = 0, cross_size = 0;
  bool wants_change = false;  ///< The members are to leave the round together, at their next vote.
  bool adds_workers = false;  ///< That change is not only a removal.
  int finished = 0;           ///< The greatest COUNT that all members have sent with "finish".
  std::string failure;        ///< Once it is set, every op of the round fails with it.

  bool operator==(const Assignment&) const = default;
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Assignment, status, round, rank, size, slot, local_size,
                                   cross_rank, cross_size, wants_change, adds_workers, finished,
                                   failure)

inline std::string assignment_key(int worker) {
  return "assignment/" + std::to_string(worker);
}

inline std::string encode(const Assignment& assignment) {
  return nlohmann::json(assignment).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

inline Assignment decode_assignment(const std::string& value) {
  return nlohmann::json::parse(value).get<Assignment>();
}

}  // namespace halay::elastic
