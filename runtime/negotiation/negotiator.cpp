#include "runtime/negotiation/negotiator.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/core/key.h"
#include "support/attributes.h"
#include "support/language.h"
#include "support/text.h"

namespace halay {
namespace {

void merge(std::vector<Variant>& variants, Variant variant) {
  const auto same = std::ranges::find(variants, variant.signature, &Variant::signature);
  if (same == variants.end()) {
    variants.push_back(std::move(variant));
  } else {
    same->ranks.insert(same->ranks.end(), variant.ranks.begin(), variant.ranks.end());
  }
}

void add_votes(std::vector<std::uint64_t>& votes, const std::vector<std::uint64_t>& more) {
  if (votes.size() < more.size()) votes.resize(more.size());
  for (std::size_t i = 0; i < more.size(); ++i) votes[i] |= more[i];
}

Departure read_departure(Reader& in) {
  Departure departure{};
  in.fill(departure.rank, departure.pending);
  return departure;
}

[[noreturn]] void throw_unexpected() {
  throw Error(ErrorCode::Aborted, "a control message is out of place");
}

}  // namespace

Negotiator::Negotiator(const Tree& tree, int rank, std::size_t cache_capacity, MakeStandIn stand_in)
    : tree_(tree),
      rank_(rank),
      parent_(tree.parent(rank)),
      roster_(tree, rank),
      self_(roster_.self()),
      names_(cache_capacity),
      stand_in_(std::move(stand_in)) {
  for (const int child : tree.children(rank)) children_.push_back({child, {}, {}});
}

void Negotiator::remove_set(int id) {
  for (Slot slot = 0; slot < entries_.size(); ++slot) {
    Entry& entry = entries_[slot];
    if (entry.arrived == 0 || entry.signature.process_set != id) continue;
    if (Proposal* own = take_own(entry)) {
      own->error.emplace(ErrorCode::InvalidUsage,
                         format_op(own->signature.collective, own->key) +
                             ": the set was removed before all its members had submitted the op");
      refused_.push_back(own);
    }
    entry.reusable = false;
    close(slot);
  }
  roster_.remove(id);
}

HALAY_FLATTEN void Negotiator::submit(Proposal& proposal) {
  if (refuse_if_lacking(proposal)) return;
  const Slot slot = acquire(proposal.key, proposal.hint);
  entries_[slot].own = &proposal;
  if (Arrival& latest = entries_[slot].notes.latest; proposal.latest.time > latest.time)
    latest = proposal.latest;
  if (!proposal.cargo.empty()) entries_[slot].notes.cargo.take(proposal.cargo);
  if (proposal.runs_alone && parent_ < 0 && self_ > 0) lone_.push_back(slot);
  ++own_pending_;
  arrive(slot, self_, proposal.signature, proposal.reusable, proposal.votes, {});
}

void Negotiator::join(Proposal& proposal) {
  join_ = &proposal;
  note_idle(Tag::Joined, rank_);
}

void Negotiator::leave() {
  leaving_ = true;
}

void Negotiator::withdraw_all() {
  for (Entry& entry : entries_) entry.own = nullptr;
  own_pending_ = 0;
  lone_.clear();
  join_ = nullptr;
  open_round_.clear();
  refused_.clear();
  rounds_.clear();
}

void Negotiator::receive(int from, std::string_view bytes) {
  Reader in(bytes);
  if (from == parent_) {
    while (!in.empty()) receive_from_parent(in);
    return;
  }
  const auto child = std::ranges::find(children_, from, &Child::rank);
  if (child == children_.end()) throw_unexpected();
  while (!in.empty()) receive_from_child(static_cast<int>(child - children_.begin()), in);
}

Negotiator::Output& Negotiator::flush() {
  if (!output_.messages.empty()) spare_message_ = std::move(output_.messages.back().bytes);
  if (!output_.rounds.empty()) spare_round_ = std::move(output_.rounds.back());
  spare_round_.clear();
  output_.messages.clear();
  output_.rounds.clear();

  // A rank that stands in must not be counted as gone.
  if (leaving_ && join_ == nullptr) continue_leaving();
  if (parent_ < 0) end_round();
  if (!lone_.empty() && !promise_ && joined_.empty()) decide_in_advance();
  output_.rounds.swap(rounds_);
  const auto send = [this](int to, Writer& out) {
    if (!out.empty())
      output_.messages.push_back({to, out.trade(std::exchange(spare_message_, {}))});
  };
  send(parent_, up_);
  for (Child& child : children_) send(child.rank, child.out);
  if (!refused_.empty()) output_.rounds.push_back(std::exchange(refused_, {}));
  return output_;
}

void Negotiator::receive_from_child(int branch, Reader& in) {
  const auto tag = in.get<Tag>();
  if (tag == Tag::Notes) {
    notes_.read(in);
    return;
  }
  if (tag == Tag::Define) {
    std::vector<Definition>& definitions = children_[branch].definitions;
    const auto slot = in.get<Slot>();
    if (slot >= definitions.size()) definitions.resize(std::size_t{slot} + 1);
    Definition& definition = definitions[slot];
    in.fill(definition.key, definition.signature, definition.reusable);
    definition.hint = {};
    return;
  }
  ++children_[branch].reports;
  if (tag == Tag::Ready || tag == Tag::Conflict) receive_ready(branch, tag, in);
  if (promise_ && promise_->branch == branch) promise_.reset();
  switch (tag) {
    case Tag::Ready:
    case Tag::Conflict: return;
    case Tag::Joined:
    case Tag::Left: return note_idle(tag, in.get<int>());
    case Tag::Leaving: return report_departure(read_departure(in));
    case Tag::Gone: return note_gone(in.get<int>());
    case Tag::Done: ++branches_done_; return;
    default: throw_unexpected();
  }
}

void Negotiator::write_notes(const Notes& notes, Writer& out, const Cargo::Route& route) {
  if (!notes.empty()) notes.write(out.put(Tag::Notes), route);
}

HALAY_FLATTEN void Negotiator::receive_ready(int branch, Tag tag, Reader& in) {
  const auto child_slot = in.get<Slot>();
  std::vector<std::uint64_t> votes;
  std::vector<Variant> variants;
  if (tag == Tag::Ready) {
    in.fill(votes);
  } else {
    variants.resize(in.get<std::size_t>());
    for (Variant& variant : variants) in.fill(variant.signature, variant.ranks);
  }

  Definition& definition = children_[branch].definitions.at(child_slot);
  const Slot slot = acquire(definition.key, definition.hint);
  ++children_[branch].undecided;
  entries_[slot].child_slots[branch] = child_slot;
  entries_[slot].notes.take(notes_);
  arrive(slot, branch, definition.signature, definition.reusable, votes, std::move(variants));
}

NameCache::Slot Negotiator::acquire(const std::string& key, NameCache::Hint& hint) {
  const Slot slot = names_.acquire(key, hint);
  if (slot >= entries_.size()) entries_.resize(slot + 1);
  return slot;
}

void Negotiator::receive_from_parent(Reader& in) {
  switch (in.get<Tag>()) {
    case Tag::Notes: return notes_.read(in);
    case Tag::Run: return receive_decision(in.get<Slot>(), in);
    case Tag::RunIfNext: return receive_condition(in);
    case Tag::StandIn: return receive_stand_in(in);
    case Tag::Reject: {
      const auto slot = in.get<Slot>();
      return reject(slot, in.get<std::string>());
    }
    case Tag::EndOfRound: return end_round();
    case Tag::EndOfJoin: {
      const auto last = in.get<int>();
      return end_join(last, in.get<int>());
    }
    case Tag::Departed: return announce_departure(read_departure(in));
    case Tag::Deserted: return announce_desertion(in.get<int>());
    case Tag::Finish: return finish();
    default: throw_unexpected();
  }
}

// All of the set's members in this subtree have joined, so the op has no slot here yet.
void Negotiator::receive_stand_in(Reader& in) {
  Definition op;
  in.fill(op.key, op.signature);
  const Slot slot = acquire(op.key, op.hint);
  open(entries_[slot], op.signature, /*reusable=*/false);
  receive_decision(slot, in);
}

HALAY_FLATTEN void Negotiator::receive_decision(Slot slot, Reader& in) {
  Entry& entry = entries_.at(slot);
  in.fill(entry.votes);
  entry.notes.forget_sums();
  entry.notes.take(notes_);
  decide(slot);
}

void Negotiator::receive_condition(Reader& in) {
  in.fill(condition_.report, condition_.key, condition_.signature, condition_.votes);
  condition_.notes.clear();
  condition_.notes.take(notes_);
  if (condition_.report > reports_) return;
  if (const std::optional<Slot> slot = names_.find(condition_.key))
    decide_if_condition_holds(*slot);
}

void Negotiator::decide_if_condition_holds(Slot slot) {
  Entry& entry = entries_[slot];
  if (!entry.passed || entry.report != condition_.report || !entry.dissent.empty() ||
      names_.name(slot) != condition_.key || entry.signature != condition_.signature) {
    return;
  }
  add_votes(entry.votes, condition_.votes);
  entry.notes.take(condition_.notes);
  decide(slot);
  end_round();
}

void Negotiator::decide_in_advance() {
  // Only the child can tell whether the splits balance, so it would need them all.
  constexpr std::size_t kMostSplits = 128;
  for (auto slot = lone_.begin(); slot != lone_.end(); ++slot) {
    const Entry& entry = entries_[*slot];
    const Mask missing = entry.set->awaited & ~entry.arrived;
    if (!std::has_single_bit(missing) || !entry.dissent.empty() ||
        entry.notes.cargo.splits.size() > kMostSplits) {
      continue;
    }
    const int branch = std::countr_zero(missing);
    Child& child = children_[branch];
    if (child.undecided > 0) continue;
    write_notes(entry.notes, child.out, {roster_, branch});
    child.out.put(Tag::RunIfNext, child.reports + 1, names_.name(*slot), entry.signature,
                  entry.votes);
    promise_ = {*slot, branch};
    lone_.erase(slot);
    return;
  }
}

void Negotiator::open(Entry& entry, const Signature& signature, bool reusable) {
  entry.set = roster_.find(signature.process_set);
  if (entry.set == nullptr) throw_unexpected();
  entry.reusable = reusable;
  const Origin &known = entry.signature.origin, &given = signature.origin;
  if (entry.signature == signature && known.place == given.place && known.rank == given.rank)
    return;
  entry.signature = signature;
  entry.defined = 0;
}

// `variants` is empty if all ranks of the branch agree on `signature`.
void Negotiator::arrive(Slot slot, int branch, const Signature& signature, bool reusable,
                        const std::vector<std::uint64_t>& votes, std::vector<Variant> variants) {
  Entry& entry = entries_[slot];
  const Mask bit = 1U << branch;
  if (entry.arrived == 0) {
    open(entry, signature, reusable);
  } else if (variants.empty() && entry.signature != signature) {
    variants.push_back({signature, roster_.ranks_in(*entry.set, bit, entry.notes.absent)});
  }
  entry.arrived |= bit;
  if (variants.empty()) entry.agreeing |= bit;
  for (Variant& variant : variants) merge(entry.dissent, std::move(variant));

  add_votes(entry.votes, votes);
  pass_up_if_complete(slot);
}

void Negotiator::pass_up_if_complete(Slot slot) {
  Entry& entry = entries_[slot];
  if (entry.arrived == 0 || entry.passed || (entry.set->awaited & ~entry.arrived) != 0) return;
  entry.passed = true;
  Notes& notes = entry.notes;
  std::vector<Variant>& variants = entry.dissent;
  if (const Mask joined = entry.set->involved & ~entry.arrived; joined != 0) {
    notes.add_absent(roster_.ranks_in(*entry.set, joined));
  }
  if (!variants.empty() && entry.agreeing != 0) {
    merge(variants, {entry.signature, roster_.ranks_in(*entry.set, entry.agreeing, notes.absent)});
  }

  if (parent_ < 0) {
    if (!variants.empty()) {
      reject(slot, describe_mismatch(names_.name(slot), std::move(variants), tree_));
    } else if (promise_ && promise_->slot == slot) {
      end_round();
      decide(slot, promise_->branch);
      end_round();
    } else {
      decide(slot);
    }
    return;
  }
  if (entry.defined != names_.generation(slot)) {
    up_.put(Tag::Define, slot, names_.name(slot), entry.signature, entry.reusable);
    entry.defined = names_.generation(slot);
  }
  write_notes(notes, up_, {roster_, Roster::kOutside});
  entry.report = reports_ + 1;
  if (variants.empty()) {
    report(Tag::Ready, slot, entry.votes);
    decide_if_condition_holds(slot);
    return;
  }
  report(Tag::Conflict, slot, variants.size());
  for (const Variant& variant : variants) up_.put(variant.signature, variant.ranks);
}

// `knowing_branch` has come to the decision by itself.
void Negotiator::decide(Slot slot, int knowing_branch) {
  Entry& entry = entries_[slot];
  if (entry.set == nullptr) throw_unexpected();
  const Mask involved =
      entry.set->involved & ~(knowing_branch == kNoBranch ? 0 : 1U << knowing_branch);
  Cargo& cargo = entry.notes.cargo;
  const bool is_eager = cargo.eager_ranks == std::ssize(entry.set->ranks);
  const bool needs_all_splits = cargo.imbalance != 0 || !entry.notes.absent.empty();
  for (int branch = 0; branch < self_; ++branch) {
    if ((involved >> branch & 1) == 0) continue;
    Writer& out = children_[branch].out;
    write_notes(entry.notes, out, {roster_, branch, is_eager, needs_all_splits});
    if ((entry.arrived >> branch & 1) != 0) {
      out.put(Tag::Run, entry.child_slots[branch], entry.votes);
    } else {
      out.put(Tag::StandIn, names_.name(slot), entry.signature, entry.votes);
    }
  }
  in_round_ |= involved;

  Proposal* own = take_own(entry);
  if (own == nullptr && join_ != nullptr && (involved >> self_ & 1) != 0) {
    own = &stand_in_();
    own->key = names_.name(slot);
    own->signature = entry.signature;
  }
  if (own != nullptr) {
    own->votes.swap(entry.votes);
    own->absent = entry.notes.absent;
    own->latest = entry.notes.latest;
    if (!cargo.empty()) std::swap(own->cargo, cargo);
    open_round_.push_back(own);
  }
  close(slot);
}

[[gnu::noinline]] void Negotiator::reject(Slot slot, const std::string& reason) {
  Entry& entry = entries_.at(slot);
  for (int branch = 0; branch < self_; ++branch) {
    if ((entry.arrived >> branch & 1) == 0) continue;
    children_[branch].out.put(Tag::Reject, entry.child_slots[branch], reason);
  }
  in_round_ |= entry.arrived;
  if (Proposal* own = take_own(entry)) {
    own->error.emplace(ErrorCode::Mismatch, reason);
    open_round_.push_back(own);
  }
  close(slot);
}

Proposal* Negotiator::take_own(Entry& entry) {
  if (entry.own != nullptr) --own_pending_;
  return std::exchange(entry.own, nullptr);
}

void Negotiator::close(Slot slot) {
  Entry& entry = entries_[slot];
  for (int branch = 0; branch < self_; ++branch) {
    if ((entry.arrived >> branch & 1) != 0) --children_[branch].undecided;
  }
  if (!lone_.empty()) std::erase(lone_, slot);
  if (promise_ && promise_->slot == slot) promise_.reset();
  entry.arrived = entry.agreeing = 0;
  entry.passed = false;
  entry.votes.clear();
  entry.dissent.clear();
  entry.notes.clear();
  entry.set = nullptr;
  names_.release(slot, entry.reusable);
}

void Negotiator::end_round() {
  if (in_round_ == 0) return;
  for (int branch = 0; branch < self_; ++branch) {
    if ((in_round_ >> branch & 1) != 0) children_[branch].out.put(Tag::EndOfRound);
  }
  in_round_ = 0;
  rounds_.push_back(std::exchange(open_round_, std::exchange(spare_round_, {})));
}

// The ops that only waited for `rank` go up first, so all are decided before the join ends.
void Negotiator::note_idle(Tag why, int rank) {
  if (why == Tag::Joined) {
    roster_.note_join(rank);
    for (Slot slot = 0; slot < entries_.size(); ++slot) pass_up_if_complete(slot);
  }
  if (parent_ >= 0) {
    report(why, rank);
    return;
  }
  if (why == Tag::Joined) {
    joined_.insert(last_to_join_ = rank);
  } else {
    joined_.erase(rank);  // If a failure has ended its join.
    left_.insert(rank);
  }
  if (joined_.empty() || std::cmp_less(joined_.size() + left_.size(), tree_.size())) return;
  joined_.clear();
  end_join(last_to_join_, left_.empty() ? -1 : *left_.begin());
}

void Negotiator::end_join(int last, int gone) {
  roster_.end_join();
  tell_children(Tag::EndOfJoin, last, gone);
  in_round_ = ~Mask{0};
  if (join_ == nullptr) return;
  join_->votes = {static_cast<std::uint64_t>(last)};
  if (gone >= 0) join_->error = rank_left(*join_, gone);
  open_round_.push_back(std::exchange(join_, nullptr));
}

void Negotiator::report_departure(const Departure& departure) {
  bool is_news = false;
  roster_.for_sets_of(departure.rank,
                      [&](Roster::Set& set) { is_news |= set.reported.add(departure); });
  if (!is_news) return;
  if (parent_ < 0) {
    announce_departure(departure);
    return;
  }
  report(Tag::Leaving, departure.rank, departure.pending);
}

// This follows, in the root's order, every decision that the rank had seen when it wrote its list.
// So a name that is pending here and missing from the list can never be decided.
void Negotiator::announce_departure(const Departure& departure) {
  roster_.for_sets_of(departure.rank, [&](Roster::Set& set) { set.announced.add(departure); });
  tell_children(Tag::Departed, departure.rank, departure.pending);
  for (Entry& entry : entries_) {
    if (entry.own != nullptr && refuse_if_lacking(*entry.own)) take_own(entry);
  }
}

bool Negotiator::refuse_if_lacking(Proposal& proposal) {
  const std::optional<int> gone =
      roster_.find(proposal.signature.process_set)->announced.lacking(proposal.key);
  if (!gone) return false;
  proposal.error = rank_left(proposal, *gone);
  refused_.push_back(&proposal);
  return true;
}

Error Negotiator::rank_left(const Proposal& proposal, int gone) const {
  return {ErrorCode::RankLeft, concat(format_op(proposal.key, proposal.signature), " needs ",
                                      tree_.describe({gone}), ", which has left the job.", kNewLine,
                                      proposal.signature.origin.place.empty()
                                          ? advise_on_early_stop(program_language(), kNewLine)
                                          : advise_on_call_order(kNewLine))};
}

void Negotiator::continue_leaving() {
  if (!pending_when_reported_) note_idle(Tag::Left, rank_);
  // A name on the list may be decided while the list travels, so a shorter list follows.
  if (pending_when_reported_ != own_pending_) {
    pending_when_reported_ = own_pending_;
    Departure departure{rank_, {}};
    for (const Entry& entry : entries_) {
      if (entry.own != nullptr) departure.pending.push_back(entry.own->key);
    }
    if (departure.pending.empty()) ++branches_done_;
    report_departure(departure);
  }
  if (own_pending_ == 0 && !has_more_to_give_ && !std::exchange(is_gone_, true)) note_gone(rank_);
  if (branches_done_ <= self_ || is_held_) return;
  leaving_ = false;
  if (parent_ < 0) {
    finish();
    return;
  }
  report(Tag::Done);
}

void Negotiator::note_gone(int rank) {
  if (parent_ >= 0) {
    report(Tag::Gone, rank);
    return;
  }
  gone_.insert(rank);
  if (std::ssize(gone_) != tree_.size() - 1) return;
  int last = 0;
  while (gone_.contains(last)) ++last;
  announce_desertion(last);
}

void Negotiator::announce_desertion(int rank) {
  if (rank == rank_) {
    is_deserted_ = true;
  } else {
    children_.at(roster_.branch_of(rank)).out.put(Tag::Deserted, rank);
  }
}

void Negotiator::finish() {
  tell_children(Tag::Finish);
  finished_ = true;
}

}  // namespace halay
