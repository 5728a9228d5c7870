#include "runtime/transport/subgroup_transport.h"

#include <halay/error.h>

#include <atomic>

#include "runtime/transport/channel.h"
#include "support/text.h"

namespace halay {
namespace {

// Process sets have the tags below the first. Open MPI over UCX has none beyond the last.
constexpr int kFirstSubgroupTag = 1 << 20, kEndOfTags = 1 << 23;
constexpr int kTagsPerSubgroup = static_cast<int>(Traffic::kCount) * Channel::kTags;

class SubgroupTransport final : public Transport {
 public:
  SubgroupTransport(std::shared_ptr<Transport> whole, std::vector<SubgroupMember> members, int own,
                    std::function<void()> check)
      : whole_(std::move(whole)),
        members_(std::move(members)),
        own_(own),
        check_(std::move(check)) {
    for (const SubgroupMember& member : members_) ranks_.push_back(member.rank);
  }

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    return whole_->send(ranks_[peer], tag_on(peer, tag), message);
  }

  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    return whole_->receive(peer == kAnyPeer ? peer : ranks_[peer], tag_on(own_, tag), room);
  }

  bool test(Transfer& transfer) override {
    const bool is_from_any = transfer.peer == kAnyPeer;
    if (!whole_->test(transfer)) return false;
    if (is_from_any)
      transfer.peer = static_cast<int>(std::ranges::find(ranks_, transfer.peer) - ranks_.begin());
    return true;
  }

  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override {
    whole_->cancel(transfer, owner);
  }

  void check_among(std::span<const int> ranks) override {
    check_();
    if (ranks.empty()) whole_->check_among(ranks_);
    for (const int rank : ranks) whole_->check_among({&ranks_[rank], 1});
  }

  void sleep(Duration limit) override { whole_->sleep(limit); }

  // The other groups go on, and this one's tags are never used again.
  void abort() noexcept override {}

 private:
  int tag_on(int receiver, int tag) const {
    return kFirstSubgroupTag + members_[receiver].tags * kTagsPerSubgroup + tag;
  }

  std::shared_ptr<Transport> whole_;
  std::vector<SubgroupMember> members_;
  std::vector<int> ranks_;
  int own_;
  std::function<void()> check_;
};

}  // namespace

int reserve_subgroup_tags() {
  constexpr int kMost = (kEndOfTags - kFirstSubgroupTag) / kTagsPerSubgroup;
  static std::atomic<int> reserved = 0;
  if (const int tags = reserved++; tags < kMost) return tags;
  throw Error(ErrorCode::Aborted, concat("a process can make at most ", kMost, " groups"));
}

std::shared_ptr<Transport> make_subgroup_transport(std::shared_ptr<Transport> whole,
                                                   std::vector<SubgroupMember> members, int own,
                                                   std::function<void()> check) {
  return std::make_shared<SubgroupTransport>(std::move(whole), std::move(members), own,
                                             std::move(check));
}

}  // namespace halay
