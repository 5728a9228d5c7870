#include "runtime/transport/channel.h"

namespace halay {

Channel::Channel(std::shared_ptr<Transport> transport, const Group& group, Traffic traffic)
    : transport_(std::move(transport)),
      ranks_(group.ranks),
      rank_(group.own),
      first_tag_((group.tag_range * static_cast<int>(Traffic::kCount) + static_cast<int>(traffic)) *
                 kTags) {}

Channel Channel::among(const std::vector<int>& ranks) const {
  Channel part = *this;
  part.ranks_.clear();
  for (const int rank : ranks) {
    if (rank == rank_) part.rank_ = part.size();
    part.ranks_.push_back(ranks_[rank]);
  }
  return part;
}

TransferList::~TransferList() {
  for (Transfer& transfer : std::span(transfers_).subspan(over_)) {
    transport_.cancel(transfer, owner_);
  }
}

bool TransferList::test() {
  while (over_ < transfers_.size()) {
    // Counted first, since one that throws is over too.
    if (transport_.test(transfers_[over_++])) continue;
    --over_;
    return false;
  }
  transfers_.clear();
  over_ = 0;
  return true;
}

}  // namespace halay
