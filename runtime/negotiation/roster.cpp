#include "runtime/negotiation/roster.h"

#include <numeric>

namespace halay {

Roster::Roster(const Tree& tree, int rank)
    : self_(static_cast<int>(tree.children(rank).size())), branch_of_(tree.size(), kOutside) {
  branch_of_[rank] = static_cast<std::uint8_t>(self_);
  for (int branch = 0; branch < self_; ++branch) {
    for (const int below : tree.subtree(tree.children(rank)[branch])) {
      branch_of_[below] = static_cast<std::uint8_t>(branch);
    }
  }
  std::vector<int> all(tree.size());
  std::iota(all.begin(), all.end(), 0);
  add(0, std::move(all));
}

void Roster::add(int id, std::vector<int> ranks) {
  await_all(sets_[id] = {std::move(ranks)});
}

Roster::Set* Roster::find(int id) {
  const auto found = id == 0 ? sets_.begin() : sets_.find(id);
  return found == sets_.end() ? nullptr : &found->second;
}

std::vector<int> Roster::ranks_in(const Set& set, Mask branches,
                                  std::span<const int> absent) const {
  std::vector<int> ranks;
  for (const int rank : set.ranks) {
    if ((branches >> branch_of_[rank] & 1) == 0) continue;
    if (!std::ranges::binary_search(absent, rank)) ranks.push_back(rank);
  }
  return ranks;
}

bool Roster::relays() const {
  return std::ranges::any_of(sets_, [this](const auto& each) {
    return each.second.involved != 0 && (each.second.involved >> self_ & 1) == 0;
  });
}

void Roster::note_join(int rank) {
  const int branch = branch_of_.at(rank);
  for_sets_of(rank, [branch](Set& set) {
    if (--set.active.at(branch) == 0) set.awaited &= ~(1U << branch);
  });
}

void Roster::end_join() {
  for (auto& [id, set] : sets_) await_all(set);
}

void Roster::await_all(Set& set) const {
  set.active = {};
  for (const int rank : set.ranks) {
    if (branch_of_[rank] == kOutside) continue;
    set.involved |= 1U << branch_of_[rank];
    ++set.active[branch_of_[rank]];
  }
  set.awaited = set.involved;
}

}  // namespace halay
