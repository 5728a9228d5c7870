#include "torch_ops/optimizer/low_rank/libtorch_checkpoint.h"

#include <torch/serialize/archive.h>

namespace halay::detail {
namespace {

constexpr const char* kArchiveKey = "power_sgd";

thread_local int scopes_without_low_rank = 0;

struct LowRankStates {
  static LowRankStates& get() {
    static auto* const instance = new LowRankStates;  // Never destroyed: optimizers may be static.
    return *instance;
  }

  std::mutex mutex;
  std::map<const void*, std::weak_ptr<LowRankState>> by_optimizer;
};

}  // namespace

std::shared_ptr<LowRankState> low_rank_state_of(const torch::optim::Optimizer& optimizer) {
  LowRankStates& states = LowRankStates::get();
  const std::scoped_lock lock(states.mutex);
  const auto found = states.by_optimizer.find(&optimizer);
  return found == states.by_optimizer.end() ? nullptr : found->second.lock();
}

void set_low_rank_state(const torch::optim::Optimizer& optimizer,
                        const std::shared_ptr<LowRankState>& state) {
  LowRankStates& states = LowRankStates::get();
  const std::scoped_lock lock(states.mutex);
  states.by_optimizer[&optimizer] = state;
  std::erase_if(states.by_optimizer, [](const auto& entry) { return entry.second.expired(); });
}

void save_low_rank(const LowRankState& state, const torch::optim::Optimizer& optimizer,
                   torch::serialize::OutputArchive& archive) {
  if (scopes_without_low_rank > 0) return;
  std::vector<at::Tensor> parameters;
  for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  }
  archive.write(kArchiveKey, to_ivalue(state.save(parameters)));
}

void load_low_rank(LowRankState& state, torch::serialize::InputArchive& archive) {
  if (scopes_without_low_rank > 0) return;
  c10::IValue saved;
  state.load(archive.try_read(kArchiveKey, saved) ? to_checkpoint(saved)
                                                  : LowRankState::Checkpoint());
}

WithoutLowRank::WithoutLowRank() {
  ++scopes_without_low_rank;
}

WithoutLowRank::~WithoutLowRank() {
  --scopes_without_low_rank;
}

}  // namespace halay::detail
