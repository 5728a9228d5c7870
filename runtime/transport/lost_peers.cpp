#include "runtime/transport/lost_peers.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "support/text.h"

namespace halay {

LostPeers::LostPeers(std::vector<std::string> hosts)
    : hosts_(std::move(hosts)), losses_(hosts_.size()) {}

void LostPeers::note(int rank, std::string what) {
  if (contains(rank)) return;
  losses_[rank] = Loss{Clock::now(), std::move(what)};
  order_.push_back(rank);
}

void LostPeers::note_abort() {
  for (int rank = 0; rank < std::ssize(hosts_); ++rank) {
    note(rank, "is out of reach, since this rank has closed its connections");
  }
}

std::string LostPeers::describe(int rank) const {
  return concat("rank ", rank, " (", hosts_[rank], ')');
}

// A rank often leaves only because another was lost, so the error also names the first.
Error LostPeers::error_for(int rank) const {
  std::string text = concat(describe(rank), ' ', losses_[rank].value_or(Loss{}).what);
  if (order_.front() != rank)
    text += concat(". The first to be lost was ", describe(order_.front()));
  return {ErrorCode::Aborted, text};
}

void LostPeers::check_among(std::span<const int> ranks) const {
  constexpr Duration kDelay = std::chrono::milliseconds(500);
  for (const int rank : order_) {
    if (!ranks.empty() && std::ranges::find(ranks, rank) == ranks.end()) continue;
    if (Clock::now() - losses_[rank].value_or(Loss{}).time >= kDelay) throw error_for(rank);
    return;
  }
}

}  // namespace halay
