// LibTorch's own save() and load() would copy the state twice, and move all of its tensors.

#include <torch/optim.h>

#include <optional>
#include <type_traits>
#include <utility>

#include "torch_ops/elastic/walks/walks.h"
#include "torch_ops/optimizer/replicas/checkpoint.h"
#include "torch_ops/optimizer/shard/libtorch_state.h"

namespace halay::detail {
namespace {

namespace optim = torch::optim;

using States = std::remove_reference_t<decltype(std::declval<optim::Optimizer&>().state())>;

void walk_options(Walker& walker, optim::SGDOptions& o) {
  walker.values(o.lr(), o.momentum(), o.dampening(), o.weight_decay(), o.nesterov());
}

template <typename Options>
  requires std::same_as<Options, optim::AdamOptions> || std::same_as<Options, optim::AdamWOptions>
void walk_options(Walker& walker, Options& o) {
  walker.values(o.lr(), std::get<0>(o.betas()), std::get<1>(o.betas()), o.eps(), o.weight_decay(),
                o.amsgrad());
}

void walk_options(Walker& walker, optim::AdagradOptions& o) {
  walker.values(o.lr(), o.lr_decay(), o.weight_decay(), o.initial_accumulator_value(), o.eps());
}

void walk_options(Walker& walker, optim::RMSpropOptions& o) {
  walker.values(o.lr(), o.alpha(), o.eps(), o.weight_decay(), o.momentum(), o.centered());
}

void walk_options(Walker& walker, optim::LBFGSOptions& o) {
  walker.values(o.lr(), o.max_iter(), o.tolerance_grad(), o.tolerance_change(), o.history_size());
  if (walker.presence(o.max_eval())) walker.values(*o.max_eval());
  if (walker.presence(o.line_search_fn())) walker.text(*o.line_search_fn());
}

void walk_owned(Walker& walker, const at::Tensor& parameter, auto&... tensors) {
  (walker.tensor(tensors, Holding::Owned, parameter), ...);
}

void walk_state(Walker& walker, const at::Tensor& parameter, optim::SGDParamState& s) {
  walk_owned(walker, parameter, s.momentum_buffer());
}

template <typename State>
  requires std::same_as<State, optim::AdamParamState> || std::same_as<State, optim::AdamWParamState>
void walk_state(Walker& walker, const at::Tensor& parameter, State& s) {
  walker.values(s.step());
  walk_owned(walker, parameter, s.exp_avg(), s.exp_avg_sq(), s.max_exp_avg_sq());
}

void walk_state(Walker& walker, const at::Tensor& parameter, optim::AdagradParamState& s) {
  walker.values(s.step());
  walk_owned(walker, parameter, s.sum());
}

void walk_state(Walker& walker, const at::Tensor& parameter, optim::RMSpropParamState& s) {
  walker.values(s.step());
  walk_owned(walker, parameter, s.square_avg(), s.momentum_buffer(), s.grad_avg());
}

void walk_state(Walker& walker, const at::Tensor& parameter, optim::LBFGSParamState& s) {
  walker.values(s.func_evals(), s.n_iter(), s.t(), s.prev_loss());
  walk_owned(walker, parameter, s.d(), s.H_diag(), s.prev_flat_grad());
  walker.tensors(s.old_dirs(), Holding::Owned, parameter);
  walker.tensors(s.old_stps(), Holding::Owned, parameter);
  walker.tensors(s.ro(), Holding::Owned, parameter);
  if (walker.presence(s.al())) walker.tensors(*s.al(), Holding::Owned, parameter);
}

// A parameter gets its state at its first step, so a rollback may have to take that away again.
template <typename State>
void walk_lazy_state(Walker& walker, States& states, const at::Tensor& parameter) {
  void* const key = parameter.unsafeGetTensorImpl();
  const auto found = states.find(key);
  optim::OptimizerParamState* state = found == states.end() ? nullptr : found->second.get();
  if (!walker.pass(state != nullptr)) {
    if (state != nullptr) states.erase(key);
    return;
  }
  if (state == nullptr) state = (states[key] = std::make_unique<State>()).get();
  walk_state(walker, parameter, dynamic_cast<State&>(*state));
}

// False if the optimizer is not of that class.
template <typename Class, typename Options, typename State>
bool walk_as(Walker& walker, optim::Optimizer& optimizer, States& states,
             std::string_view class_name) {
  if (dynamic_cast<Class*>(&optimizer) == nullptr) return false;
  walker.label({}, class_name);
  walk_options(walker, dynamic_cast<Options&>(optimizer.defaults()));
  for (optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    walk_options(walker, dynamic_cast<Options&>(group.options()));
    for (const at::Tensor& each : group.params()) walk_lazy_state<State>(walker, states, each);
  }
  return true;
}

void walk_checkpoint(Walker& walker, optim::Optimizer& optimizer, bool keeps_state) {
  walker.label({}, typeid(optimizer).name());
  if (!walker.has_values()) return;
  std::string checkpoint = walker.loads() ? "" : save_checkpoint(optimizer);
  walker.text(checkpoint);
  if (!walker.loads()) return;
  if (keeps_state) {
    load_options(checkpoint, optimizer);
  } else {
    load_checkpoint(checkpoint, optimizer);
  }
}

// Adagrad has its state from the start, and that of LBFGS has other sizes.
int count_moments(const optim::OptimizerOptions& options) {
  if (const auto* o = dynamic_cast<const optim::AdamOptions*>(&options))
    return o->amsgrad() ? 3 : 2;
  if (const auto* o = dynamic_cast<const optim::AdamWOptions*>(&options))
    return o->amsgrad() ? 3 : 2;
  if (const auto* o = dynamic_cast<const optim::SGDOptions*>(&options))
    return o->momentum() != 0 ? 1 : 0;
  if (const auto* o = dynamic_cast<const optim::RMSpropOptions*>(&options))
    return 1 + (o->momentum() > 0 ? 1 : 0) + (o->centered() ? 1 : 0);
  return 0;
}

}  // namespace

std::vector<std::size_t> expected_state(const optim::Optimizer& optimizer) {
  std::vector<std::size_t> sizes;
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& each : group.params()) {
      if (!each.requires_grad() || !each.is_cpu() || each.layout() != at::kStrided) continue;
      if (optimizer.state().count(each.unsafeGetTensorImpl()) != 0) continue;
      sizes.insert(sizes.end(), count_moments(group.options()), each.nbytes());
    }
  }
  return sizes;
}

void walk_optimizer(Walker& walker, optim::Optimizer& optimizer, bool keeps_state) {
  using namespace torch::optim;
  if (has_shares(optimizer))
    throw Error(ErrorCode::InvalidArgument, "an elastic state cannot hold a sharded optimizer");
  walker.label({}, "parameter groups:", std::ssize(optimizer.param_groups()));
  for (OptimizerParamGroup& group : optimizer.param_groups()) {
    walker.label({}, "parameters in a group:", std::ssize(group.params()));
    // They need not belong to a module of the state. One that does is copied only once.
    for (at::Tensor& parameter : group.params()) {
      walker.label({}, "an optimizer's parameter");
      walker.parameter(parameter);
      walker.tensor(parameter, Holding::Registered, parameter);
    }
  }
  // Every rank takes part in a broadcast, so even one that keeps its state needs room for another.
  std::optional<States> discarded;  // Even an empty map would allocate in each commit.
  States& states = keeps_state ? discarded.emplace() : optimizer.state();
  const bool is_known =
      walk_as<SGD, SGDOptions, SGDParamState>(walker, optimizer, states, "SGD") ||
      walk_as<Adam, AdamOptions, AdamParamState>(walker, optimizer, states, "Adam") ||
      walk_as<AdamW, AdamWOptions, AdamWParamState>(walker, optimizer, states, "AdamW") ||
      walk_as<Adagrad, AdagradOptions, AdagradParamState>(walker, optimizer, states, "Adagrad") ||
      walk_as<RMSprop, RMSpropOptions, RMSpropParamState>(walker, optimizer, states, "RMSprop") ||
      walk_as<LBFGS, LBFGSOptions, LBFGSParamState>(walker, optimizer, states, "LBFGS");
  if (!is_known) walk_checkpoint(walker, optimizer, keeps_state);
}

}  // namespace halay::detail
