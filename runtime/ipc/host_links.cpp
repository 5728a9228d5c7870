#include "runtime/ipc/host_links.h"

#include <map>

#include "runtime/core/log.h"
#include "runtime/ipc/segment.h"
#include "support/text.h"

namespace halay {
namespace {

// What each rank has in shared memory besides its slots.
struct Post {
  Doorbell doorbell;
  RingConnection::Ring to_parent, from_parent;
};

}  // namespace

HostLinks::HostLinks(const mpi::Communicator& world, const Membership& membership) {
  const Tree& tree = membership.tree;
  auto own_bell = std::make_shared<Doorbell>();
  doorbells.by_rank.resize(world.size());
  doorbells.by_rank[world.rank()] = own_bell.get();
  doorbells.memory = std::move(own_bell);
  if (membership.settings.cpu_operations != CpuOperations::Shm ||
      tree.host_count() == tree.size()) {
    return;
  }

  // A segment of its own, since threads may ring a doorbell after the back ends are gone.
  auto segment = std::make_shared<Segment>(world.split(tree.host_of(world.rank())), sizeof(Post));
  shares_memory = all_have_shared_memory(world, segment->problem(), membership.settings.log_level);
  if (!shares_memory) return;
  std::map<int, Post*> posts;
  for (const int rank : tree.ranks_of(tree.host_of(world.rank()))) {
    auto* post = reinterpret_cast<Post*>(segment->region(static_cast<int>(posts.size())));
    posts[rank] = post;
    doorbells.by_rank[rank] = &post->doorbell;
  }
  for (const auto& [rank, post] : posts) {
    Post& own = *posts.at(world.rank());
    if (rank == tree.parent(world.rank())) {
      tubes.emplace_back(rank, post->doorbell, own.to_parent, own.from_parent);
    } else if (tree.parent(rank) == world.rank()) {
      tubes.emplace_back(rank, post->doorbell, post->from_parent, post->to_parent);
    }
  }
  doorbells.memory = std::move(segment);
}

bool all_have_shared_memory(const mpi::Communicator& members, const std::string& problem,
                            LogLevel log_level) {
  const std::string first = first_problem(members, problem);
  if (first.empty() || members.rank() != 0) return first.empty();
  log(log_level, LogLevel::Warning,
      concat("no shared memory, so all ranks use MPI, which is slower. On ", first, '.', kNewLine,
             "In a container, give /dev/shm more room (docker run --shm-size)."));
  return false;
}

}  // namespace halay
