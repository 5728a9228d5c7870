#pragma once

#include <halay/error.h>

#include <array>
#include <functional>
#include <optional>

#include "runtime/core/wire.h"
#include "runtime/negotiation/name_cache.h"
#include "runtime/negotiation/notes.h"
#include "runtime/negotiation/roster.h"
#include "runtime/negotiation/validation.h"

namespace halay {

/// One rank's offer to run an op. Its owner keeps it alive until it comes back in a Round.
struct Proposal {
  std::string key;  ///< See key.h.
  Signature signature;
  /// In: this rank's words. Out: those of all ranks, combined with OR. A join gets the last rank.
  std::vector<std::uint64_t> votes;
  /// False for a name that will not come again, and so is not worth caching.
  bool reusable = true;
  /// Out: why the op will not run.
  std::optional<Error> error;
  /// The negotiator's own. It stays good for as long as the name is the same.
  NameCache::Hint hint{};
  /// Out: the members that had joined, and stand in. In rising order.
  std::vector<int> absent{};
  /// In: this rank's. Out: the latest of all members'.
  Arrival latest{};
  /// In: what this rank sends along. Out: the sums, and at least the items that are for this rank.
  /// With `absent` members or an imbalance, it has all splits.
  Cargo cargo{};
  /// In: the op would gain nothing from fusion, so it may be decided in advance.
  bool runs_alone = false;
};

/// Proposals that were decided together. Apart from those with an error, every rank gets the same
/// rounds in the same order, less the ops of sets that it is not in. So each can fuse by itself.
using Round = std::vector<Proposal*>;

/// One rank's part in agreeing which ops are ready everywhere. It has no MPI, thread or clock.
///
/// A rank tells its parent about a name once all whom its Roster awaits have submitted it; the root
/// then decides, and the decision flows back down. Each rank numbers names for itself and teaches
/// its parent the numbers, and the parent answers in the child's numbers. So caches never have to
/// agree, and an eviction cannot race with a message: a pending name keeps its number.
///
/// When an op lacks only one child, the root decides it in advance: "if your next report is that
/// this op is ready, it runs, in a round of its own". Both ends judge that same report by the same
/// rule, so it needs no answer, and two ranks agree on an op with one message each. The order holds
/// since the root does this only while it owes that child no other decision.
class Negotiator {
 public:
  struct Output {
    std::vector<Message> messages;
    std::vector<Round> rounds;
  };

  /// Gives an empty proposal, in which a rank that has joined learns of an op.
  using MakeStandIn = std::function<Proposal&()>;

  /// `tree` must outlive it.
  Negotiator(const Tree& tree, int rank, std::size_t cache_capacity, MakeStandIn stand_in = {});

  /// Every rank must know of a set before any submits to it, and none may have joined.
  void add_set(int id, std::vector<int> ranks) { roster_.add(id, std::move(ranks)); }

  /// Fails what is pending in it. No message about the set may still be on its way here.
  void remove_set(int id);

  bool relays() const { return roster_.relays(); }

  /// The name must not be pending on this rank, and leave() not have been called.
  void submit(Proposal& proposal);

  /// Instead of submit(). Until the proposal comes back, which is when every rank has joined or
  /// left, no op waits for this rank, and it may submit none.
  void join(Proposal& proposal);

  /// This rank will submit nothing more. What it has submitted can still complete.
  void leave();

  /// While a rank holds it, none gets to finished(). One that `has_more_to_give` does not count for
  /// is_deserted() either.
  void hold_end(bool is_held, bool has_more_to_give) {
    is_held_ = is_held;
    has_more_to_give_ = has_more_to_give;
  }

  void receive(int from, std::string_view bytes);

  /// What the calls since the last flush have led to. It is valid until the next, which uses its
  /// room again.
  Output& flush();

  /// Forgets this rank's pending proposals, so that their owner may free them.
  void withdraw_all();

  /// Every rank has left and has nothing pending.
  bool finished() const { return finished_; }

  /// All other ranks have left and have nothing pending, but this one has not left.
  bool is_deserted() const { return is_deserted_ && !pending_when_reported_; }

  /// A rank that is known to have left, if any.
  std::optional<int> departed() { return roster_.find(0)->announced.lacking(""); }

  std::size_t cached_names() const { return names_.size(); }

 private:
  using Slot = NameCache::Slot;
  using Mask = Roster::Mask;

  enum class Tag : std::uint8_t {
    // Up.
    Define,
    Ready,
    Conflict,
    Joined,
    Left,
    Leaving,
    Gone,
    Done,
    // Both ways, before the op that they belong to.
    Notes,
    // Down.
    Run,
    RunIfNext,
    StandIn,
    Reject,
    EndOfRound,
    EndOfJoin,
    Departed,
    Deserted,
    Finish,
  };

  // What is known of one name in this subtree.
  struct Entry {
    Signature signature;        // Of the first branch to arrive.
    std::uint64_t defined = 0;  // The generation for which the parent has `signature`.
    bool reusable = true;
    bool passed = false;       // It waits for the parent's decision.
    std::uint64_t report = 0;  // The number of the report that passed it.
    Mask arrived = 0;
    Mask agreeing = 0;
    Roster::Set* set = nullptr;  // Only while a branch has arrived.
    Notes notes;  // Like the votes: what has been gathered, and after that what was decided.
    std::vector<Variant> dissent;
    std::vector<std::uint64_t> votes;
    Proposal* own = nullptr;
    std::array<Slot, Roster::kMaxChildren> child_slots{};
  };

  // What a child means by one of its slots, and where that name was last seen in this rank's cache.
  struct Definition {
    std::string key;
    Signature signature;
    bool reusable = true;
    NameCache::Hint hint;
  };

  struct Child {
    int rank;
    std::vector<Definition> definitions;
    Writer out;
    std::uint64_t reports = 0;  // How many have come from it.
    int undecided = 0;          // The entries at which it has arrived.
  };

  // A decision in advance, as the root remembers it until the child's next report.
  struct Promise {
    Slot slot;
    int branch;
  };

  // The same, as the child has received it.
  struct Condition {
    std::uint64_t report = 0;  // The one that it is about. 0 for none.
    std::string key;
    Signature signature;
    std::vector<std::uint64_t> votes;
    Notes notes;
  };

  static constexpr int kNoBranch = -1;

  void receive_from_child(int branch, Reader& in);
  void receive_from_parent(Reader& in);
  void receive_ready(int branch, Tag tag, Reader& in);
  void receive_stand_in(Reader& in);
  void receive_condition(Reader& in);
  static void write_notes(const Notes& notes, Writer& out, const Cargo::Route& route);

  template <typename... Values>
  void report(const Values&... values) {
    ++reports_;
    up_.put(values...);
  }

  Slot acquire(const std::string& key, NameCache::Hint& hint);
  void open(Entry& entry, const Signature& signature, bool reusable);
  void arrive(Slot slot, int branch, const Signature& signature, bool reusable,
              const std::vector<std::uint64_t>& votes, std::vector<Variant> variants);
  void pass_up_if_complete(Slot slot);
  void receive_decision(Slot slot, Reader& in);
  void decide(Slot slot, int knowing_branch = kNoBranch);
  void decide_in_advance();
  void decide_if_condition_holds(Slot slot);
  void reject(Slot slot, const std::string& reason);
  Proposal* take_own(Entry& entry);
  void close(Slot slot);
  void end_round();

  void note_idle(Tag why, int rank);
  void end_join(int last, int gone);
  Error rank_left(const Proposal& proposal, int gone) const;

  void report_departure(const Departure& departure);
  void announce_departure(const Departure& departure);
  bool refuse_if_lacking(Proposal& proposal);
  void continue_leaving();
  void note_gone(int rank);
  void announce_desertion(int rank);
  void finish();

  template <typename... Values>
  void tell_children(const Values&... values) {
    for (Child& child : children_) child.out.put(values...);
  }

  const Tree& tree_;
  int rank_;
  int parent_;
  Roster roster_;
  int self_;  // This rank's branch.
  std::vector<Child> children_;
  Writer up_;
  std::uint64_t reports_ = 0;

  NameCache names_;
  std::vector<Entry> entries_;  // By slot.
  std::size_t own_pending_ = 0;

  Round open_round_;
  Mask in_round_ = 0;  // The children that have been told of a decision in it.
  Notes notes_;        // As just received.
  Round refused_;
  std::vector<Round> rounds_;
  Output output_;
  Round spare_round_;
  std::string spare_message_;

  std::vector<Slot> lone_;  // At the root: its own open ops that run alone, oldest first.
  std::optional<Promise> promise_;
  Condition condition_;

  MakeStandIn stand_in_;
  Proposal* join_ = nullptr;
  std::set<int> joined_, left_;  // At the root. No rank is in both.
  int last_to_join_ = -1;

  bool leaving_ = false;
  bool is_held_ = false, has_more_to_give_ = false;
  bool is_gone_ = false;  // It has left, and has said that it has nothing more for any rank.
  std::set<int> gone_;    // At the root.
  bool is_deserted_ = false;
  std::optional<std::size_t> pending_when_reported_;
  int branches_done_ = 0;
  bool finished_ = false;
};

}  // namespace halay
