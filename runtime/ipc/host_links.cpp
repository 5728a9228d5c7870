#include "runtime/ipc/host_links.h"

#include <map>

#include "runtime/core/log.h"
#include "support/text.h"

namespace halay {
namespace {

// What each rank has in the segment.
struct LinkRegion {
  Doorbell doorbell;
  RingConnection::Ring to_parent, from_parent;
  Outbox outbox;
};

}  // namespace

HostLinks::HostLinks(ChannelBootstrap& world, const Membership& membership,
                     std::shared_ptr<OwnDoorbell> own)
    : own_(std::move(own)), doorbells_(world.size()), outboxes_(world.size()) {
  const Tree& tree = membership.tree;
  const int rank = world.rank();
  doorbells_[rank] = &own_->private_doorbell();
  if (membership.settings.cpu_operations != CpuOperations::Shm ||
      tree.host_count() == tree.size()) {
    return;
  }
  segment_ = share_on_every_host(world, tree, sizeof(LinkRegion), membership.settings.log_level);
  if (!segment_) return;

  std::map<int, LinkRegion*> regions;
  for (const int peer : tree.ranks_of(tree.host_of(rank))) {
    auto* region =
        reinterpret_cast<LinkRegion*>(segment_->region(static_cast<int>(regions.size())));
    regions[peer] = region;
    doorbells_[peer] = &region->doorbell;
    outboxes_[peer] = &region->outbox;
  }
  LinkRegion& mine = *regions.at(rank);
  for (const auto& [peer, theirs] : regions) {
    if (peer == tree.parent(rank)) {
      rings_.emplace_back(peer, theirs->doorbell, mine.to_parent, mine.from_parent);
    } else if (tree.parent(peer) == rank) {
      rings_.emplace_back(peer, theirs->doorbell, theirs->from_parent, theirs->to_parent);
    }
  }
  own_->share(mine.doorbell);
}

std::unique_ptr<Segment> share_on_every_host(ChannelBootstrap& members, const Tree& tree,
                                             std::size_t region_bytes, LogLevel log_level) {
  ChannelBootstrap host = members.among(tree.ranks_of(tree.host_of(members.rank())));
  auto segment = std::make_unique<Segment>(host, region_bytes);
  const std::string problem = first_problem(members, segment->problem());
  if (problem.empty()) return segment;
  if (members.rank() == 0) {
    log(log_level, LogLevel::Warning,
        concat("no shared memory, so all ranks send messages, which is slower. On ", problem, '.',
               kNewLine, "In a container, give /dev/shm more room (docker run --shm-size)."));
  }
  return nullptr;
}

}  // namespace halay
