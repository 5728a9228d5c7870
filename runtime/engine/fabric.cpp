#include "runtime/engine/fabric.h"

#include <map>

#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/cuda/gpu_backend.h"
#include "runtime/engine/local_backend.h"
#include "runtime/mpi/mpi_backend.h"
#include "runtime/shm/shm_backend.h"

namespace halay {
namespace {

// What each rank has in shared memory besides its slots.
struct Post {
  Doorbell doorbell;
  Tube::Ring to_parent, from_parent;
};

std::vector<int> ranks_by_host(const Tree& tree) {
  std::vector<int> ranks;
  for (int host = 0; host < tree.host_count(); ++host) {
    ranks.insert(ranks.end(), tree.ranks_of(host).begin(), tree.ranks_of(host).end());
  }
  return ranks;
}

}  // namespace

Fabric::Fabric(const mpi::Communicator& world, const Membership& membership,
               timeline::Recorder* recorder)
    : one_host_(membership.tree.host_count() == 1),
      cpu_backend_(world.size() == 1 ? "local" : "mpi") {
  const Settings& settings = membership.settings;
  const Reducer reducer(settings.simd);
  auto own = std::make_shared<Doorbell>();
  doorbells_.by_rank.resize(world.size());
  doorbells_.by_rank[world.rank()] = own.get();
  doorbells_.memory = std::move(own);

  const auto make_flat = [&]() -> std::unique_ptr<Backend> {
    if (world.size() == 1) return std::make_unique<LocalBackend>(reducer, recorder);
    return std::make_unique<MpiBackend>(world.duplicate(), ranks_by_host(membership.tree), reducer,
                                        settings.chunk_bytes, recorder);
  };
  flat_ = make_flat();
  // Not as an argument, since all ranks must make their communicators in the same order.
  std::unique_ptr<Backend> for_gpus = make_flat();
  device_ =
      make_gpu_backend(world.duplicate(), std::move(for_gpus), membership.tree, settings, recorder);
  if (settings.cpu_operations == CpuOperations::Shm &&
      membership.tree.host_count() < world.size()) {
    share_memory(world, membership, reducer, recorder);
  }
  if (world.rank() != 0) return;
  log(settings.log_level, LogLevel::Info,
      concat("ranks: ", world.size(), ", hosts: ", membership.tree.host_count(),
             ", CPU back end: ", cpu_backend_, ", kernels: ", reducer.instruction_set()));
}

void Fabric::share_memory(const mpi::Communicator& world, const Membership& membership,
                          Reducer reducer, timeline::Recorder* recorder) {
  const Tree& tree = membership.tree;
  const std::size_t chunk_bytes = membership.settings.chunk_bytes;
  const mpi::Communicator host = world.split(tree.host_of(world.rank()));
  // Two segments, since threads may ring a doorbell after the back ends are gone.
  auto bells = std::make_shared<Segment>(host, sizeof(Post));
  auto staging = std::make_unique<Segment>(host, ShmBackend::region_bytes(chunk_bytes));
  const std::string problem =
      first_problem(world, staging->problem().empty() ? bells->problem() : staging->problem());
  if (!problem.empty()) {
    if (world.rank() != 0) return;
    log(membership.settings.log_level, LogLevel::Warning,
        concat("no shared memory, so all ranks use MPI, which is slower. On ", problem,
               ".\n       In a container, give /dev/shm more room (docker run --shm-size)."));
    return;
  }

  std::vector<Doorbell*> local;
  std::map<int, Post*> posts;
  for (const int rank : tree.ranks_of(tree.host_of(world.rank()))) {
    posts[rank] = reinterpret_cast<Post*>(bells->region(static_cast<int>(local.size())));
    local.push_back(doorbells_.by_rank[rank] = &posts[rank]->doorbell);
  }
  for (const auto& [rank, post] : posts) {
    Post& own = *posts.at(world.rank());
    if (rank == tree.parent(world.rank())) {
      tubes_.emplace_back(rank, post->doorbell, own.to_parent, own.from_parent);
    } else if (tree.parent(rank) == world.rank()) {
      tubes_.emplace_back(rank, post->doorbell, post->from_parent, post->to_parent);
    }
  }
  doorbells_.memory = std::move(bells);

  std::optional<ShmBackend::Uplink> uplink;
  if (!one_host_) {
    uplink.emplace();
    for (int h = 0; h < tree.host_count(); ++h) {
      uplink->host_sizes.push_back(static_cast<int>(tree.ranks_of(h).size()));
    }
    mpi::Communicator leaders = world.split(host.rank() == 0 ? 0 : -1);
    if (host.rank() == 0) {
      uplink->leaders = std::make_unique<MpiBackend>(std::move(leaders), std::vector<int>(),
                                                     reducer, chunk_bytes, recorder);
    }
  }
  shm_ = std::make_unique<ShmBackend>(std::move(staging), std::move(local), host.rank(),
                                      std::move(uplink), reducer, chunk_bytes, recorder);
  cpu_backend_ = one_host_ ? "shm" : "shm+mpi";
}

Backend& Fabric::route(const Batch& batch, DeviceKind device) const {
  if (device == DeviceKind::Cuda) return *device_;
  const bool in_two_levels = batch.reduction && !batch.reduction->is_elementwise();
  return shm_ && (one_host_ || in_two_levels) ? *shm_ : *flat_;
}

}  // namespace halay
