#include "runtime/negotiation/negotiator.h"

#include <algorithm>

#include "runtime/common/text.h"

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

Departure read_departure(Reader& in) {
  Departure departure{};
  in.fill(departure.rank, departure.pending);
  return departure;
}

[[noreturn]] void throw_unexpected() {
  throw Error(ErrorCode::Aborted, "a control message is out of place");
}

}  // namespace

Negotiator::Negotiator(const Tree& tree, int rank, std::size_t cache_capacity)
    : tree_(tree),
      rank_(rank),
      parent_(tree.parent(rank)),
      self_(static_cast<int>(tree.children(rank).size())),
      names_(cache_capacity) {
  for (const int child : tree.children(rank)) children_.push_back({child, {}, {}});
}

void Negotiator::submit(Proposal& proposal) {
  if (refuse_if_lacking(proposal)) return;
  const Slot slot = acquire(proposal.name, proposal.hint);
  entries_[slot].own = &proposal;
  ++own_pending_;
  arrive(slot, self_, proposal.signature, proposal.reusable, proposal.votes, {});
}

void Negotiator::leave() {
  leaving_ = true;
}

void Negotiator::withdraw_all() {
  for (Entry& entry : entries_) entry.own = nullptr;
  own_pending_ = 0;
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
  if (leaving_) continue_leaving();
  if (parent_ < 0) end_round();
  Output output{.messages = {}, .rounds = std::exchange(rounds_, {})};
  if (!up_.empty()) output.messages.push_back({parent_, up_.take()});
  for (Child& child : children_) {
    if (!child.out.empty()) output.messages.push_back({child.rank, child.out.take()});
  }
  if (!refused_.empty()) output.rounds.push_back(std::exchange(refused_, {}));
  return output;
}

void Negotiator::receive_from_child(int member, Reader& in) {
  switch (const auto tag = in.get<Tag>()) {
    case Tag::Define: {
      std::vector<Definition>& definitions = children_[member].definitions;
      const auto slot = in.get<Slot>();
      if (slot >= definitions.size()) definitions.resize(std::size_t{slot} + 1);
      Definition& definition = definitions[slot];
      in.fill(definition.name, definition.signature, definition.reusable);
      definition.hint = {};
      return;
    }
    case Tag::Ready:
    case Tag::Conflict: return receive_ready(member, tag, in);
    case Tag::Leaving: return report_departure(read_departure(in));
    case Tag::Done: ++members_done_; return;
    default: throw_unexpected();
  }
}

void Negotiator::receive_ready(int member, Tag tag, Reader& in) {
  const auto child_slot = in.get<Slot>();
  std::vector<std::uint64_t> votes;
  std::vector<Variant> variants;
  if (tag == Tag::Ready) {
    in.fill(votes);
  } else {
    variants.resize(in.get<std::size_t>());
    for (Variant& variant : variants) in.fill(variant.signature, variant.ranks);
  }

  Definition& definition = children_[member].definitions.at(child_slot);
  const Slot slot = acquire(definition.name, definition.hint);
  entries_[slot].child_slots[member] = child_slot;
  arrive(slot, member, definition.signature, definition.reusable, votes, std::move(variants));
}

NameCache::Slot Negotiator::acquire(const std::string& name, NameCache::Hint& hint) {
  const Slot slot = names_.acquire(name, hint);
  if (slot >= entries_.size()) entries_.resize(slot + 1);
  return slot;
}

void Negotiator::receive_from_parent(Reader& in) {
  switch (in.get<Tag>()) {
    case Tag::Run: {
      const auto slot = in.get<Slot>();
      return decide(slot, in.get<std::vector<std::uint64_t>>(), nullptr);
    }
    case Tag::Reject: {
      const auto slot = in.get<Slot>();
      const auto reason = in.get<std::string>();
      return decide(slot, {}, &reason);
    }
    case Tag::EndOfRound: return end_round();
    case Tag::Departed: return announce_departure(read_departure(in));
    case Tag::Finish: return finish();
    default: throw_unexpected();
  }
}

// `variants` is empty if all ranks of the member agree on `signature`.
void Negotiator::arrive(Slot slot, int member, const Signature& signature, bool reusable,
                        const std::vector<std::uint64_t>& votes, std::vector<Variant> variants) {
  Entry& entry = entries_[slot];
  const std::uint32_t bit = 1U << member;
  if (entry.arrived == 0) {
    entry.reusable = reusable;
    if (entry.signature != signature) {
      entry.signature = signature;
      entry.defined = 0;
    }
  } else if (variants.empty() && entry.signature != signature) {
    variants.push_back({signature, ranks_of(bit)});
  }
  entry.arrived |= bit;
  if (variants.empty()) entry.agreeing |= bit;
  for (Variant& variant : variants) merge(entry.dissent, std::move(variant));

  if (entry.votes.size() < votes.size()) entry.votes.resize(votes.size());
  for (std::size_t i = 0; i < votes.size(); ++i) entry.votes[i] |= votes[i];

  if (entry.arrived == (2U << self_) - 1) pass_up(slot);
}

std::vector<int> Negotiator::ranks_of(std::uint32_t members) const {
  std::vector<int> ranks;
  if ((members >> self_ & 1) != 0) ranks.push_back(rank_);
  for (int member = 0; member < self_; ++member) {
    if ((members >> member & 1) == 0) continue;
    const std::vector<int> below = tree_.subtree(children_[member].rank);
    ranks.insert(ranks.end(), below.begin(), below.end());
  }
  return ranks;
}

void Negotiator::pass_up(Slot slot) {
  Entry& entry = entries_[slot];
  std::vector<std::uint64_t> votes = std::exchange(entry.votes, {});
  std::vector<Variant> variants = std::exchange(entry.dissent, {});
  if (!variants.empty() && entry.agreeing != 0) {
    merge(variants, {entry.signature, ranks_of(entry.agreeing)});
  }

  if (parent_ < 0) {
    if (variants.empty()) return decide(slot, std::move(votes), nullptr);
    const std::string reason = describe_mismatch(names_.name(slot), std::move(variants));
    return decide(slot, {}, &reason);
  }
  if (entry.defined != names_.generation(slot)) {
    up_.put(Tag::Define, slot, names_.name(slot), entry.signature, entry.reusable);
    entry.defined = names_.generation(slot);
  }
  if (variants.empty()) {
    up_.put(Tag::Ready, slot, votes);
    return;
  }
  up_.put(Tag::Conflict, slot, variants.size());
  for (const Variant& variant : variants) up_.put(variant.signature, variant.ranks);
}

void Negotiator::decide(Slot slot, std::vector<std::uint64_t> votes, const std::string* rejection) {
  Entry& entry = entries_.at(slot);
  for (int member = 0; member < self_; ++member) {
    Writer& out = children_[member].out;
    if (rejection != nullptr) {
      out.put(Tag::Reject, entry.child_slots[member], *rejection);
    } else {
      out.put(Tag::Run, entry.child_slots[member], votes);
    }
  }
  round_is_open_ = true;
  if (Proposal* own = std::exchange(entry.own, nullptr)) {
    own->votes = std::move(votes);
    if (rejection != nullptr) own->error.emplace(ErrorCode::Mismatch, *rejection);
    open_round_.push_back(own);
    --own_pending_;
  }
  entry.arrived = entry.agreeing = 0;
  names_.release(slot, entry.reusable);
}

void Negotiator::end_round() {
  if (!std::exchange(round_is_open_, false)) return;
  tell_children(Tag::EndOfRound);
  rounds_.push_back(std::exchange(open_round_, {}));
}

void Negotiator::report_departure(const Departure& departure) {
  if (!reported_.add(departure)) return;
  if (parent_ < 0) return announce_departure(departure);
  up_.put(Tag::Leaving, departure.rank, departure.pending);
}

// This follows, in the root's order, every decision that the rank had seen when it wrote its list.
// So a name that is pending here and missing from the list can never be decided.
void Negotiator::announce_departure(const Departure& departure) {
  announced_.add(departure);
  tell_children(Tag::Departed, departure.rank, departure.pending);
  for (Entry& entry : entries_) {
    if (entry.own == nullptr || !refuse_if_lacking(*entry.own)) continue;
    entry.own = nullptr;
    --own_pending_;
  }
}

bool Negotiator::refuse_if_lacking(Proposal& proposal) {
  const std::optional<int> gone = announced_.lacking(proposal.name);
  if (!gone) return false;
  proposal.error.emplace(
      ErrorCode::RankLeft,
      concat(format_op(proposal.signature.collective, proposal.name), " needs ",
             tree_.describe({*gone}),
             ", which has left the job.\n       Every rank must run the same number of steps: "
             "give each the same number of batches."));
  refused_.push_back(&proposal);
  return true;
}

void Negotiator::continue_leaving() {
  // A name on the list may be decided while the list travels, so a shorter list follows.
  if (pending_when_reported_ != own_pending_) {
    pending_when_reported_ = own_pending_;
    Departure departure{rank_, {}};
    for (const Entry& entry : entries_) {
      if (entry.own != nullptr) departure.pending.push_back(entry.own->name);
    }
    if (departure.pending.empty()) ++members_done_;
    report_departure(departure);
  }
  if (members_done_ <= self_) return;
  leaving_ = false;
  if (parent_ < 0) return finish();
  up_.put(Tag::Done);
}

void Negotiator::finish() {
  tell_children(Tag::Finish);
  finished_ = true;
}

}  // namespace halay
