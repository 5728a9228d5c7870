#include "runtime/engine/backend_set.h"

#include "runtime/backends/adasum/adasum.h"
#include "runtime/backends/chunk_size.h"
#include "runtime/backends/direct/direct_backend.h"
#include "runtime/backends/local_backend.h"
#include "runtime/backends/net/net_backend.h"
#include "runtime/backends/shm/shm_backend.h"
#include "runtime/transport/fabric.h"

namespace halay {
namespace {

BulkChannel bulk_channel(const BackendSet::Context& context, const Group& members,
                         Traffic traffic) {
  return {Channel(context.transport, members, traffic), bulk_bytes(context.membership.is_over_tcp)};
}

}  // namespace

BackendSet::BackendSet(std::shared_ptr<const Group> members, const Context& context,
                       const std::function<void()>& while_waiting)
    : members_(std::move(members)),
      tree_(context.membership.tree.among(members_->ranks)),
      transport_kind_(context.membership.transport),
      reducer_(context.membership.settings.simd),
      eager_(*members_, tree_, reducer_),
      flat_(make_flat(context, Traffic::Cpu)) {
  if (context.links.shares_memory() && tree_.host_count() < tree_.size()) {
    share_memory(context, while_waiting);
  } else if (tree_.host_count() == tree_.size() && tree_.size() > 2) {
    make_hierarchical(context, {std::make_unique<LocalBackend>(reducer_),
                                std::make_unique<LocalBackend>(reducer_)});
  }
  if (context.gpu != nullptr) {
    device_ = context.gpu->open(*members_, tree_,
                                Channel(context.transport, *members_, Traffic::GpuSetup),
                                make_flat(context, Traffic::GpuThroughHost));
  }
}

std::unique_ptr<Backend> BackendSet::with_adasum(std::unique_ptr<Backend> backend) const {
  return adasum::add_to(std::move(backend), adasum::make_cpu_processor(), members_->own,
                        members_->size());
}

std::unique_ptr<Backend> BackendSet::make_flat(const Context& context, Traffic traffic) const {
  if (members_->size() == 1) return std::make_unique<LocalBackend>(reducer_);
  std::vector<std::vector<int>> hosts;
  hosts.reserve(tree_.host_count());
  for (int host = 0; host < tree_.host_count(); ++host) hosts.push_back(tree_.ranks_of(host));
  return with_adasum(std::make_unique<NetBackend>(bulk_channel(context, *members_, traffic),
                                                  std::move(hosts), reducer_,
                                                  context.membership.settings.chunk_bytes));
}

void BackendSet::make_hierarchical(const Context& context,
                                   HierarchicalBackend::WithinHost within_host) {
  hierarchical_ = std::make_unique<HierarchicalBackend>(
      std::move(within_host), bulk_channel(context, *members_, Traffic::BetweenHosts), tree_,
      reducer_, context.membership.settings.chunk_bytes);
}

void BackendSet::share_memory(const Context& context, const std::function<void()>& while_waiting) {
  const Settings& settings = context.membership.settings;
  const std::vector<int>& local = tree_.ranks_of(tree_.host_of(members_->own));
  const int local_size = static_cast<int>(local.size());
  const bool is_one_host = tree_.host_count() == 1;

  // The segment has the slots of the shm back end, and then the direct one's part. On several hosts
  // it has the slots of the two within a hierarchical one.
  const std::size_t chunk = settings.chunk_bytes;
  const std::size_t local_chunk =
      is_one_host ? chunk : std::min(chunk, choose_chunk_bytes({}, {.ranks = local_size}));
  const std::size_t slots = ShmBackend::region_bytes(local_chunk, local_size);
  const std::size_t buffers = is_one_host ? DirectBackend::region_bytes() : slots;
  ChannelBootstrap setup(Channel(context.transport, *members_, Traffic::Setup), settings,
                         while_waiting);
  const Striping striping =
      is_one_host ? agree_on_striping(setup, context.membership.cores, slots) : Striping{};
  const std::size_t bytes = striping.stripes * slots + buffers;
  HostMemory memory{share_on_every_host(setup, tree_, bytes, settings.log_level), 0, {}, 0};
  if (!memory.segment) return;
  for (const int member : local) {
    if (member == members_->own) memory.rank = memory.size();
    memory.doorbells.push_back(context.links.doorbells()[members_->ranks[member]]);
  }
  if (is_one_host) {
    shm_ = with_adasum(std::make_unique<ShmBackend>(memory, reducer_, chunk, striping));
    if (std::optional<PeerArenas> arenas = PeerArenas::connect(setup)) {
      memory.offset = striping.stripes * slots;
      shm_ = std::make_unique<DirectBackend>(std::move(shm_), std::move(memory), std::move(*arenas),
                                             reducer_);
    }
    return;
  }

  auto collect = std::make_unique<ShmBackend>(memory, reducer_, local_chunk);
  memory.offset = slots;
  make_hierarchical(
      context, {std::move(collect), std::make_unique<ShmBackend>(memory, reducer_, local_chunk)});
}

Backend& BackendSet::choose(const Batch& batch, DeviceKind device) const {
  if (device == DeviceKind::Cuda) return *device_;
  if (shm_) return *shm_;
  if (hierarchical_ && hierarchical_->takes(batch)) return *hierarchical_;
  return *flat_;
}

void BackendSet::finish_eagerly(const Batch& batch, const Cargo& cargo) {
  eager_.finish(batch, cargo, /*in_two_levels=*/hierarchical_ && hierarchical_->takes(batch));
}

std::string_view BackendSet::cpu_backend() const {
  if (shm_) return "shm";
  if (hierarchical_ && tree_.host_count() < tree_.size())
    return name_of(transport_kind_, /*beside_shm=*/true);
  return members_->size() == 1 ? "local" : name_of(transport_kind_);
}

void BackendSet::free_cpu_backends() {
  shm_.reset();
  hierarchical_.reset();
  flat_.reset();
}

}  // namespace halay
