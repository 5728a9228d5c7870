#include "torch_ops/optimizer/replicas/checkpoint.h"

#include <c10/util/ScopeExit.h>
#include <torch/optim/lbfgs.h>
#include <torch/serialize/archive.h>

#include <unordered_map>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/optimizer/low_rank/libtorch_checkpoint.h"

namespace halay::detail {
namespace {

using torch::optim::Optimizer;
using torch::serialize::InputArchive;
using torch::serialize::OutputArchive;

[[noreturn]] void refuse_to_save(std::string_view reason) {
  throw Error(ErrorCode::InvalidArgument, concat("optimizer cannot be saved: ", reason));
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
  const WithoutLowRank only_the_optimizer;
  optimizer.load(state);
}

void read_options(InputArchive& archive, Optimizer& optimizer) {
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    InputArchive options;
    archive.read(concat("options", i), options);
    optimizer.param_groups()[i].options().serialize(options);
  }
}

void load_onto(at::Device device, std::string_view bytes, Optimizer& optimizer) {
  InputArchive archive, state;
  archive.load_from(bytes.data(), bytes.size(), device);
  archive.read("state", state);
  optimizer.state().clear();
  load_with_ties(state, optimizer);
  read_options(archive, optimizer);
}

}  // namespace

std::string save_checkpoint(Optimizer& optimizer) try {
  make_savable(optimizer);
  OutputArchive archive, state(archive.compilation_unit());
  const WithoutLowRank only_the_optimizer;
  optimizer.save(state);
  archive.write("state", state);
  // Not every version's load() restores these.
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    OutputArchive options(archive.compilation_unit());
    optimizer.param_groups()[i].options().serialize(options);
    archive.write(concat("options", i), options);
  }
  std::string bytes;
  archive.save_to([&](const void* data, std::size_t size) {
    bytes.append(static_cast<const char*>(data), size);
    return size;
  });
  return bytes;
} catch (const c10::Error& error) {
  refuse_to_save(error.what_without_backtrace());
} catch (const std::exception& error) {
  refuse_to_save(error.what());
}

// An archive puts all its tensors on one device, so it is read once for each.
void load_checkpoint(std::string_view bytes, Optimizer& optimizer) {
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

void load_options(std::string_view bytes, Optimizer& optimizer) {
  InputArchive archive;
  archive.load_from(bytes.data(), bytes.size(), at::Device(at::kCPU));
  read_options(archive, optimizer);
}

}  // namespace halay::detail
