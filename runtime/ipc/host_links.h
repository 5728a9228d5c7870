#pragma once

#include "runtime/core/membership.h"
#include "runtime/ipc/outbox.h"
#include "runtime/ipc/own_doorbell.h"
#include "runtime/ipc/ring_connection.h"
#include "runtime/ipc/segment.h"
#include "runtime/transport/allgather.h"

namespace halay {

/// How the ranks of a host wake each other and pass messages, if they share memory.
class HostLinks {
 public:
  /// Every rank must construct it. If any lacks shared memory, none uses it, and rank 0 warns.
  HostLinks(ChannelBootstrap& world, const Membership& membership,
            std::shared_ptr<OwnDoorbell> own);
  HostLinks(const HostLinks&) = delete;
  HostLinks& operator=(const HostLinks&) = delete;
  ~HostLinks() { own_->unshare(); }

  bool shares_memory() const { return segment_ != nullptr; }

  /// By rank. Null for other ranks that share no memory with this one.
  const std::vector<Doorbell*>& doorbells() const { return doorbells_; }

  /// Null for a rank that shares no memory with this one.
  Outbox* outbox_of(int rank) const { return outboxes_[rank]; }

  /// To this rank's neighbours in the tree that share its memory.
  std::vector<RingConnection>& rings() { return rings_; }

 private:
  std::shared_ptr<OwnDoorbell> own_;
  std::unique_ptr<Segment> segment_;
  std::vector<Doorbell*> doorbells_;
  std::vector<Outbox*> outboxes_;
  std::vector<RingConnection> rings_;
};

/// Gives each host of `tree` a segment. Every member must call it. If any rank cannot have one, all
/// get null, and the first warns.
std::unique_ptr<Segment> share_on_every_host(ChannelBootstrap& members, const Tree& tree,
                                             std::size_t region_bytes, LogLevel log_level);

}  // namespace halay
