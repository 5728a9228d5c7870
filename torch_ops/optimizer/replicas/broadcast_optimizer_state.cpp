// The state travels as the optimizer's own checkpoint, so it works for any kind that has one.

#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <unordered_set>

#include "support/text.h"
#include "torch_ops/ops/core/call.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/replicas/broadcast.h"

namespace halay::detail {
namespace {

using torch::optim::Optimizer;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

constexpr char kSaved = 'S', kFailed = 'F';

void require_same_optimizers(Runtime& runtime, const Optimizer& optimizer,
                             const BroadcastOptions& options) {
  std::vector<std::int64_t> counts;
  std::string shapes;
  for (const auto& group : optimizer.param_groups()) {
    counts.push_back(std::ssize(group.params()));
    for (const at::Tensor& p : group.params()) shapes += concat(p.scalar_type(), p.sizes());
  }
  const std::vector<std::string> all = synchronize(allgather_text(
      runtime,
      concat(c10::demangle(typeid(optimizer).name()), " (groups of ", format_shape(counts),
             " parameters, checksum of their shapes ", std::hex, hash_of(shapes), ')'),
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

// LBFGS keeps a list for its own sums, which it writes before it reads. Until its history is full,
// some are undefined, and its save() throws on those.
void make_savable(Optimizer& optimizer) {
  for (const auto& [key, state] : optimizer.state()) {
    auto* const lbfgs = dynamic_cast<torch::optim::LBFGSParamState*>(state.get());
    if (lbfgs == nullptr || !lbfgs->al()) continue;
    for (at::Tensor& sum : *lbfgs->al()) {
      if (!sum.defined()) sum = at::zeros({});
    }
  }
}

// Returns kSaved and the archive, or kFailed and the reason, which all ranks must learn.
std::string save(Optimizer& optimizer) try {
  make_savable(optimizer);
  OutputArchive archive, state(archive.compilation_unit());
  optimizer.save(state);
  archive.write("state", state);
  // Not every version's load() restores these.
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    OutputArchive options(archive.compilation_unit());
    optimizer.param_groups()[i].options().serialize(options);
    archive.write(concat("options", i), options);
  }
  std::string bytes(1, kSaved);
  archive.save_to([&](const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return bytes;
} catch (const c10::Error& error) {
  return kFailed + std::string(error.what_without_backtrace());
} catch (const std::exception& error) {
  return kFailed + std::string(error.what());
}

// LibTorch's load() moves a parameter's state once for each time that it is listed, which leaves
// that of tied weights null. So while it runs, other tensors take the place of the repeats.
void load_with_ties(InputArchive& state, Optimizer& optimizer) {
  std::unordered_set<const void*> seen;
  std::vector<std::pair<at::Tensor*, at::Tensor>> repeats;
  for (auto& group : optimizer.param_groups()) {
    for (at::Tensor& p : group.params()) {
      if (!seen.insert(p.unsafeGetTensorImpl()).second)
        repeats.emplace_back(&p, std::exchange(p, p.detach()));
    }
  }
  const auto restore = c10::make_scope_exit([&] {
    for (auto& [place, tied] : repeats) {
      optimizer.state().erase(std::exchange(*place, tied).unsafeGetTensorImpl());
    }
  });
  optimizer.load(state);
}

void load_onto(at::Device device, std::string_view bytes, Optimizer& optimizer) {
  InputArchive archive, state;
  archive.load_from(bytes.data(), bytes.size(), device);
  archive.read("state", state);
  optimizer.state().clear();
  load_with_ties(state, optimizer);
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    InputArchive options;
    archive.read(concat("options", i), options);
    optimizer.param_groups()[i].options().serialize(options);
  }
}

// An archive puts all its tensors on one device, so it is read once for each.
void load(std::string_view bytes, Optimizer& optimizer) {
  std::unordered_map<at::Device, std::vector<void*>> keys;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& p : group.params()) keys[p.device()].push_back(p.unsafeGetTensorImpl());
  }
  if (keys.size() <= 1) {
    load_onto(keys.empty() ? at::kCPU : keys.begin()->first, bytes, optimizer);
    return;
  }
  std::remove_reference_t<decltype(optimizer.state())> kept;
  for (const auto& [device, own] : keys) {
    load_onto(device, bytes, optimizer);
    for (void* key : own) {
      if (auto& state = optimizer.state()[key]) kept[key] = std::move(state);
    }
  }
  optimizer.state() = std::move(kept);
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
    throw Error(
        ErrorCode::InvalidArgument,
        "broadcast_optimizer_state: the root's optimizer cannot be saved: " + bytes.substr(1));
  }
  if (!is_root) load(std::string_view(bytes).substr(1), optimizer);
}

}  // namespace halay::detail
