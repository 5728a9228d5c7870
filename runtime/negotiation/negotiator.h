#pragma once

#include <halay/error.h>

#include <array>
#include <optional>

#include "runtime/negotiation/departures.h"
#include "runtime/negotiation/name_cache.h"
#include "runtime/negotiation/tree.h"
#include "runtime/negotiation/validation.h"
#include "runtime/negotiation/wire.h"

namespace halay {

/// One rank's offer to run an op. Its owner keeps it alive until it comes back in a Round.
struct Proposal {
  std::string name;
  Signature signature;
  /// In: this rank's words. Out: those of all ranks, combined with OR.
  std::vector<std::uint64_t> votes;
  /// False for a name that will not come again, and so is not worth caching.
  bool reusable = true;
  /// Out: why the op will not run.
  std::optional<Error> error;
  /// The negotiator's own. It stays good for as long as the name is the same.
  NameCache::Hint hint{};
};

/// Proposals that were decided together. Apart from those with an error, every rank gets the same
/// rounds with the same names in the same order, so each can fuse a round by itself.
using Round = std::vector<Proposal*>;

/// One rank's part in agreeing which ops are ready everywhere. It has no MPI, thread or clock.
///
/// A rank tells its parent about a name once its whole subtree has submitted it; the root then
/// decides, and the decision flows back down. Each rank numbers names for itself and teaches its
/// parent the numbers, and the parent answers in the child's numbers. So caches never have to
/// agree, and an eviction cannot race with a message: a pending name keeps its number.
class Negotiator {
 public:
  struct Output {
    std::vector<Message> messages;
    std::vector<Round> rounds;
  };

  /// `tree` must outlive it.
  Negotiator(const Tree& tree, int rank, std::size_t cache_capacity);

  /// The name must not be pending on this rank, and leave() not have been called.
  void submit(Proposal& proposal);

  /// This rank will submit nothing more. What it has submitted can still complete.
  void leave();

  void receive(int from, std::string_view bytes);

  /// What the calls since the last flush have led to.
  Output flush();

  /// Forgets this rank's pending proposals, so that their owner may free them.
  void withdraw_all();

  /// Every rank has left and has nothing pending.
  bool finished() const { return finished_; }

  std::size_t cached_names() const { return names_.size(); }

 private:
  using Slot = NameCache::Slot;
  static constexpr int kMaxChildren = 2 * Tree::kMaxFanout;

  enum class Tag : std::uint8_t {
    // Up.
    Define,
    Ready,
    Conflict,
    Leaving,
    Done,
    // Down.
    Run,
    Reject,
    EndOfRound,
    Departed,
    Finish,
  };

  // What is known of one name in this subtree. Members are the children, then this rank.
  struct Entry {
    Signature signature;        // Of the first member to arrive.
    std::uint64_t defined = 0;  // The generation for which the parent has `signature`.
    bool reusable = true;
    std::uint32_t arrived = 0;  // One bit for each member.
    std::uint32_t agreeing = 0;
    std::vector<Variant> dissent;
    std::vector<std::uint64_t> votes;
    Proposal* own = nullptr;
    std::array<Slot, kMaxChildren> child_slots{};
  };

  // What a child means by one of its slots, and where that name was last seen in this rank's cache.
  struct Definition {
    std::string name;
    Signature signature;
    bool reusable = true;
    NameCache::Hint hint;
  };

  struct Child {
    int rank;
    std::vector<Definition> definitions;
    Writer out;
  };

  void receive_from_child(int member, Reader& in);
  void receive_from_parent(Reader& in);
  void receive_ready(int member, Tag tag, Reader& in);

  Slot acquire(const std::string& name, NameCache::Hint& hint);
  void arrive(Slot slot, int member, const Signature& signature, bool reusable,
              const std::vector<std::uint64_t>& votes, std::vector<Variant> variants);
  std::vector<int> ranks_of(std::uint32_t members) const;
  void pass_up(Slot slot);
  void decide(Slot slot, std::vector<std::uint64_t> votes, const std::string* rejection);
  void end_round();

  void report_departure(const Departure& departure);
  void announce_departure(const Departure& departure);
  bool refuse_if_lacking(Proposal& proposal);
  void continue_leaving();
  void finish();

  template <typename... Values>
  void tell_children(const Values&... values) {
    for (Child& child : children_) child.out.put(values...);
  }

  const Tree& tree_;
  int rank_;
  int parent_;
  int self_;  // This rank's number among the members.
  std::vector<Child> children_;
  Writer up_;

  NameCache names_;
  std::vector<Entry> entries_;  // By slot.
  std::size_t own_pending_ = 0;

  Round open_round_;
  bool round_is_open_ = false;
  Round refused_;
  std::vector<Round> rounds_;

  Departures reported_, announced_;
  bool leaving_ = false;
  std::optional<std::size_t> pending_when_reported_;
  int members_done_ = 0;
  bool finished_ = false;
};

}  // namespace halay
