#include "runtime/engine/backend_set.h"

#include "runtime/backends/adasum/adasum.h"
#include "runtime/backends/local_backend.h"
#include "runtime/backends/net/net_backend.h"
#include "runtime/backends/shm/shm_backend.h"

namespace halay {
namespace {

std::vector<int> ranks_by_host(const Tree& tree) {
  std::vector<int> ranks;
  for (int host = 0; host < tree.host_count(); ++host) {
    ranks.insert(ranks.end(), tree.ranks_of(host).begin(), tree.ranks_of(host).end());
  }
  return ranks;
}

// What a host passes on has the tensor's type. Its mean always fits, but its sum need not.
bool may_overflow_on_a_host(const Reduction& reduction) {
  if (reduction.dtype != DataType::Float16 || reduction.op == Min || reduction.op == Max)
    return false;
  return reduction.divisor == 1 || reduction.prescale != 1;
}

}  // namespace

BackendSet::BackendSet(std::shared_ptr<const Group> team, const mpi::Communicator& members,
                       const Surroundings& around)
    : team_(std::move(team)), tree_(around.membership.tree.among(team_->ranks)) {
  const Settings& settings = around.membership.settings;
  const Reducer reducer(settings.simd);
  const auto make_flat = [&]() -> std::unique_ptr<Backend> {
    if (members.size() == 1) return std::make_unique<LocalBackend>(reducer);
    return with_adasum(std::make_unique<NetBackend>(members.duplicate(), ranks_by_host(tree_),
                                                    reducer, around.membership.chunks.copy));
  };
  flat_ = make_flat();
  // Also without a GPU, since all members must make their communicators in the same order.
  std::unique_ptr<Backend> on_host = make_flat();
  mpi::Communicator for_gpus = members.duplicate();
  if (around.gpu != nullptr) {
    device_ = around.gpu->open(*team_, tree_, std::move(for_gpus), std::move(on_host));
  }
  if (around.post.shares_memory && tree_.host_count() < tree_.size()) {
    share_memory(members, around, reducer);
  }
}

std::unique_ptr<Backend> BackendSet::with_adasum(std::unique_ptr<Backend> backend) const {
  return adasum::add_to(std::move(backend), adasum::make_cpu_processor(), team_->own,
                        team_->size());
}

void BackendSet::share_memory(const mpi::Communicator& members, const Surroundings& around,
                              Reducer reducer) {
  const Settings& settings = around.membership.settings;
  const ChunkSizes chunks = around.membership.chunks;
  const mpi::Communicator host = members.split(tree_.host_of(members.rank()));
  auto staging =
      std::make_unique<Segment>(host, ShmBackend::region_bytes(chunks.largest, host.size()));
  if (!all_have_shared_memory(members, staging->problem(), settings.log_level)) return;

  std::vector<Doorbell*> local;
  for (const int member : tree_.ranks_of(tree_.host_of(members.rank()))) {
    local.push_back(around.post.doorbells.by_rank[team_->ranks[member]]);
  }
  std::optional<ShmBackend::Uplink> uplink;
  if (!is_one_host()) {
    uplink.emplace();
    for (int h = 0; h < tree_.host_count(); ++h) {
      uplink->host_sizes.push_back(static_cast<int>(tree_.ranks_of(h).size()));
    }
    mpi::Communicator leaders = members.split(host.rank() == 0 ? 0 : -1);
    if (host.rank() == 0) {
      uplink->leaders = std::make_unique<NetBackend>(std::move(leaders), std::vector<int>(),
                                                     reducer, chunks.copy);
    }
  }
  shm_ = with_adasum(std::make_unique<ShmBackend>(std::move(staging), std::move(local), host.rank(),
                                                  std::move(uplink), reducer, chunks));
}

Backend& BackendSet::route(const Batch& batch, DeviceKind device) const {
  if (device == DeviceKind::Cuda) return *device_;
  const bool in_two_levels = batch.reduction && !batch.reduction->is_elementwise() &&
                             !may_overflow_on_a_host(*batch.reduction) && !batch.scatters() &&
                             !batch.is_adasum();
  return shm_ && (is_one_host() || in_two_levels) ? *shm_ : *flat_;
}

std::string_view BackendSet::cpu_backend() const {
  if (shm_) return is_one_host() ? "shm" : "shm+mpi";
  return team_->size() == 1 ? "local" : "mpi";
}

}  // namespace halay
