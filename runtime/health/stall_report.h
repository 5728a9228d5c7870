#pragma once

#include <halay/types.h>

#include <optional>
#include <string>
#include <vector>

#include "runtime/core/tree.h"
#include "runtime/core/wire.h"
#include "support/clock.h"

namespace halay {

/// An op that one rank has submitted and that has not finished there.
struct Unfinished {
  std::string key;
  Collective collective;
  Duration age;
  bool running;         ///< All ranks had it, and its data is moving.
  std::string place{};  ///< See Origin.
  int peer = kAnyRank;  ///< Of a send or a receive.
  bool is_fetch = false;
};

/// Which limit an op has passed.
enum class Expiry : std::uint8_t { None, OfSettings, OfOp };

/// One rank's answer when rank 0 asks what everybody is waiting for.
struct RankState {
  /// Only this many ops are spelled out; the others travel as hashes.
  static constexpr std::size_t kMostListed = 6;

  std::vector<Unfinished> oldest;     ///< Oldest first.
  std::vector<std::uint64_t> hashes;  ///< Of the keys of all unfinished ops.
  std::string last_submitted;
  std::string patient_call;        ///< The join or shutdown that it is in, if any.
  std::vector<int> awaited_in{0};  ///< The rank's process sets. None while it is in a join.
  bool is_waiting = false;         ///< A thread is blocked on an op.
  Duration blocked{0};  ///< For how long a caller has waited, while no op came, ran or ended.

  Expiry expiry = Expiry::None;

  void add(Unfinished op);
  void write(Writer& out) const;
  static RankState read(Reader& in);
};

/// The states of all ranks, without one for a rank that did not answer.
using Census = std::vector<std::optional<RankState>>;

/// The age of the oldest op in a census.
Duration longest_wait(const Census& census);

/// Lists the oldest ops, with the ranks that have and have not submitted each, and what to do.
std::string describe_stall(const Tree& tree, const Census& census);

/// Names the ranks that did not answer. Empty unless others wait for them in a patient call.
std::string describe_silence(const Tree& tree, const Census& census);

/// Empty unless all ranks have been blocked for `least`, and each op lacks one of them.
std::string describe_deadlock(const Tree& tree, const Census& census, Duration least);

/// What is pending on one rank, and who is missing.
std::string describe_rank(const Tree& tree, const Census& census, int rank);

/// The same without an answer from rank 0, and so without who is missing.
std::string describe_rank_alone(const Tree& tree, const RankState& state, int rank);

/// `allreduce "loss" has waited 60 s`.
std::string describe_wait(const Unfinished& op);

}  // namespace halay
