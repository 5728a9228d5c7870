#pragma once

#include <vector>

#include "runtime/core/group.h"
#include "runtime/transport/transport.h"

namespace halay {

/// The users of a group's tags. Each has its own, since they keep no common order.
enum class Traffic {
  Control,
  Setup,
  Cpu,
  BetweenHosts,
  GpuSetup,
  GpuThroughHost,
  PointToPoint,
  Subgroups,
  kCount
};

/// One user's part of a transport: some ranks, which count from 0 here, and kTags tags.
class Channel {
 public:
  static constexpr int kTags = 4;

  /// This rank must be a member.
  Channel(std::shared_ptr<Transport> transport, const Group& group, Traffic traffic);

  /// The same tags among only these of its ranks, which include this one.
  Channel among(const std::vector<int>& ranks) const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  Transport& transport() const { return *transport_; }

  Transfer send(int peer, int tag, std::span<const std::byte> message) const {
    return transport_->send(ranks_[peer], first_tag_ + tag, message);
  }

  /// With kAnyPeer, the Transfer gets the sender's rank in the job.
  Transfer receive(int peer, int tag, std::span<std::byte> room) const {
    return transport_->receive(peer == kAnyPeer ? peer : ranks_[peer], first_tag_ + tag, room);
  }

 private:
  std::shared_ptr<Transport> transport_;
  std::vector<int> ranks_;  // Of the job.
  int rank_;
  int first_tag_;
};

/// Transfers that are awaited together. Its destructor cancels those that are left.
class TransferList {
 public:
  /// `transport` must outlive it. `owner` holds the buffers of all transfers that will be added.
  TransferList(Transport& transport, std::shared_ptr<void> owner)
      : transport_(transport), owner_(std::move(owner)) {}
  TransferList(const TransferList&) = delete;
  TransferList& operator=(const TransferList&) = delete;
  ~TransferList();

  void add(const Transfer& transfer) { transfers_.push_back(transfer); }

  /// Whether all are complete. The list is then empty.
  bool test();

 private:
  Transport& transport_;
  std::shared_ptr<void> owner_;
  std::vector<Transfer> transfers_;
  std::size_t over_ = 0;  // This many of the first are over.
};

}  // namespace halay
