// The state travels as the optimizer's own checkpoint, so it works for any kind that has one.

#include <c10/util/Type.h>
#include <torch/optim/optimizer.h>

#include "support/text.h"
#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/low_rank/libtorch_checkpoint.h"
#include "torch_ops/optimizer/replicas/broadcast.h"
#include "torch_ops/optimizer/replicas/checkpoint.h"
#include "torch_ops/optimizer/shard/libtorch_state.h"

namespace halay::detail {
namespace {

using torch::optim::Optimizer;

constexpr char kSaved = 'S', kFailed = 'F';

void require_same_optimizers(Runtime& runtime, const Optimizer& optimizer,
                             const BroadcastOptions& options) {
  std::vector<std::int64_t> counts;
  std::string shapes;
  for (const auto& group : optimizer.param_groups()) {
    counts.push_back(std::ssize(group.params()));
    for (const at::Tensor& p : group.params()) shapes += concat(p.scalar_type(), p.sizes());
  }
  const std::vector<std::string> all = synchronize(
      allgather_text(runtime,
                     concat(c10::demangle(typeid(optimizer).name()),
                            low_rank_state_of(optimizer) ? " with power_sgd" : "", " (groups of ",
                            format_shape(counts), " parameters, checksum of their shapes ",
                            std::hex, hash_of(shapes), ')'),
                     {options.name + ".layout", options.process_set}));
  const std::vector<int> ranks = resolve_set(runtime, options.process_set).ranks();
  std::vector<Opinion> opinions;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (!all[i].empty()) opinions.push_back({all[i], {ranks[i]}});
  }
  const std::string difference = describe_disagreement("the optimizer", opinions);
  if (!difference.empty())
    throw Error(ErrorCode::Mismatch, "broadcast_optimizer_state: " + difference);
}

// Returns kSaved and the archive, or kFailed and the reason, which all ranks must learn.
std::string save(Optimizer& optimizer) try {
  make_whole(optimizer);  // As it will be on the other ranks.
  return kSaved + save_checkpoint(optimizer);
} catch (const Error& error) {
  return kFailed + std::string(error.reason());
}

}  // namespace

void broadcast_optimizer_state(Runtime& runtime, Optimizer& optimizer, int root,
                               const BroadcastOptions& options) {
  const BroadcastOptions named{options.name.empty() ? "optimizer.state" : options.name,
                               options.process_set};
  require_same_optimizers(runtime, optimizer, named);
  const bool is_root = runtime.place().rank == root;
  const std::string bytes =
      synchronize(broadcast_text(runtime, is_root ? save(optimizer) : "", root, named));
  if (bytes.front() == kFailed) {
    throw Error(ErrorCode::InvalidArgument,
                "broadcast_optimizer_state: the root's " + bytes.substr(1));
  }
  if (!is_root) load_checkpoint(std::string_view(bytes).substr(1), optimizer);
  if (const auto low_rank = low_rank_state_of(optimizer)) {
    low_rank->broadcast(runtime, root, {named.name + ".power_sgd", named.process_set});
  }
}

}  // namespace halay::detail
