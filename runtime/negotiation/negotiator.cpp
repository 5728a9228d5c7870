#include "runtime/negotiation/negotiator.h"

#include <algorithm>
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

void unite(std::vector<int>& ranks, const std::vector<int>& more) {
  ranks.insert(ranks.end(), more.begin(), more.end());
  std::ranges::sort(ranks);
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

void Negotiator::Notes::take(Notes& other) {
  if (other.empty()) return;
  unite(absent, other.absent);
  if (other.latest.time > latest.time) latest = other.latest;
  other = {};
}

void Negotiator::Notes::write(Writer& out) const {
  if (!absent.empty()) out.put(Tag::Absent, absent);
  if (latest.rank >= 0) out.put(Tag::Latest, latest.rank, latest.time);
}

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

Negotiator::Output Negotiator::flush() {
  // A rank that stands in must not be counted as gone.
  if (leaving_ && join_ == nullptr) continue_leaving();
  if (parent_ < 0) end_round();
  Output output{.messages = {}, .rounds = std::exchange(rounds_, {})};
  if (!up_.empty()) output.messages.push_back({parent_, up_.take()});
  for (Child& child : children_) {
    if (!child.out.empty()) output.messages.push_back({child.rank, child.out.take()});
  }
  if (!refused_.empty()) output.rounds.push_back(std::exchange(refused_, {}));
  return output;
}

void Negotiator::receive_from_child(int branch, Reader& in) {
  switch (const auto tag = in.get<Tag>()) {
    case Tag::Define: {
      std::vector<Definition>& definitions = children_[branch].definitions;
      const auto slot = in.get<Slot>();
      if (slot >= definitions.size()) definitions.resize(std::size_t{slot} + 1);
      Definition& definition = definitions[slot];
      in.fill(definition.key, definition.signature, definition.reusable);
      definition.hint = {};
      return;
    }
    case Tag::Absent: return in.fill(notes_.absent);
    case Tag::Latest: return in.fill(notes_.latest.rank, notes_.latest.time);
    case Tag::Ready:
    case Tag::Conflict: return receive_ready(branch, tag, in);
    case Tag::Joined:
    case Tag::Left: return note_idle(tag, in.get<int>());
    case Tag::Leaving: return report_departure(read_departure(in));
    case Tag::Done: ++branches_done_; return;
    default: throw_unexpected();
  }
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
    case Tag::Absent: return in.fill(notes_.absent);
    case Tag::Latest: return in.fill(notes_.latest.rank, notes_.latest.time);
    case Tag::Run: return receive_decision(in.get<Slot>(), in);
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
  if (!entry.notes.empty()) entry.notes = {};
  entry.notes.take(notes_);
  decide(slot);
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

  if (entry.votes.size() < votes.size()) entry.votes.resize(votes.size());
  for (std::size_t i = 0; i < votes.size(); ++i) entry.votes[i] |= votes[i];
  pass_up_if_complete(slot);
}

void Negotiator::pass_up_if_complete(Slot slot) {
  Entry& entry = entries_[slot];
  if (entry.arrived == 0 || entry.passed || (entry.set->awaited & ~entry.arrived) != 0) return;
  entry.passed = true;
  Notes& notes = entry.notes;
  std::vector<Variant>& variants = entry.dissent;
  if (const Mask joined = entry.set->involved & ~entry.arrived; joined != 0) {
    unite(notes.absent, roster_.ranks_in(*entry.set, joined));
  }
  if (!variants.empty() && entry.agreeing != 0) {
    merge(variants, {entry.signature, roster_.ranks_in(*entry.set, entry.agreeing, notes.absent)});
  }

  if (parent_ < 0) {
    if (variants.empty()) {
      decide(slot);
      return;
    }
    return reject(slot, describe_mismatch(names_.name(slot), std::move(variants), tree_));
  }
  if (entry.defined != names_.generation(slot)) {
    up_.put(Tag::Define, slot, names_.name(slot), entry.signature, entry.reusable);
    entry.defined = names_.generation(slot);
  }
  notes.write(up_);
  if (variants.empty()) {
    up_.put(Tag::Ready, slot, entry.votes);
    return;
  }
  up_.put(Tag::Conflict, slot, variants.size());
  for (const Variant& variant : variants) up_.put(variant.signature, variant.ranks);
}

void Negotiator::decide(Slot slot) {
  Entry& entry = entries_[slot];
  if (entry.set == nullptr) throw_unexpected();
  const Mask involved = entry.set->involved;
  for (int branch = 0; branch < self_; ++branch) {
    if ((involved >> branch & 1) == 0) continue;
    Writer& out = children_[branch].out;
    entry.notes.write(out);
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
  entry.arrived = entry.agreeing = 0;
  entry.passed = false;
  entry.votes.clear();
  entry.dissent.clear();
  if (!entry.notes.empty()) entry.notes = {};
  entry.set = nullptr;
  names_.release(slot, entry.reusable);
}

void Negotiator::end_round() {
  if (in_round_ == 0) return;
  for (int branch = 0; branch < self_; ++branch) {
    if ((in_round_ >> branch & 1) != 0) children_[branch].out.put(Tag::EndOfRound);
  }
  in_round_ = 0;
  rounds_.push_back(std::exchange(open_round_, {}));
}

// The ops that only waited for `rank` go up first, so all are decided before the join ends.
void Negotiator::note_idle(Tag why, int rank) {
  if (why == Tag::Joined) {
    roster_.note_join(rank);
    for (Slot slot = 0; slot < entries_.size(); ++slot) pass_up_if_complete(slot);
  }
  if (parent_ >= 0) {
    up_.put(why, rank);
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
  up_.put(Tag::Leaving, departure.rank, departure.pending);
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
  if (branches_done_ <= self_ || is_held_) return;
  leaving_ = false;
  if (parent_ < 0) {
    finish();
    return;
  }
  up_.put(Tag::Done);
}

void Negotiator::finish() {
  tell_children(Tag::Finish);
  finished_ = true;
}

}  // namespace halay
