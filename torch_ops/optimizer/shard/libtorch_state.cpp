#include "torch_ops/optimizer/shard/libtorch_state.h"

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include "support/text.h"
#include "torch_ops/optimizer/shard/state_share.h"

namespace halay::detail {
namespace {

namespace optim = torch::optim;

template <typename State>
void for_each_moment(State& state, const auto& visit) {
  if constexpr (requires { state.exp_avg(); }) {
    visit("exp_avg", state.exp_avg());
    visit("exp_avg_sq", state.exp_avg_sq());
    visit("max_exp_avg_sq", state.max_exp_avg_sq());
  }
  if constexpr (requires { state.square_avg(); }) {
    visit("square_avg", state.square_avg());
    visit("grad_avg", state.grad_avg());
  }
  if constexpr (requires { state.momentum_buffer(); })
    visit("momentum_buffer", state.momentum_buffer());
  if constexpr (requires { state.sum(); }) visit("sum", state.sum());
}

template <typename State>
StateFields fields_of(const State& state) {
  StateFields fields;
  if constexpr (requires { state.step(); })
    fields.emplace_back("step", at::scalar_tensor(state.step(), at::kLong));
  for_each_moment(state, [&](const char* name, const at::Tensor& moment) {
    if (moment.defined()) fields.emplace_back(name, moment);
  });
  return fields;
}

template <typename State>
State state_from(const StateFields& fields) {
  State state;
  for (const auto& field : fields) {
    if constexpr (requires { state.step(); }) {
      if (field.first == "step") state.step(field.second.item<std::int64_t>());
    }
    for_each_moment(state, [&](std::string_view name, at::Tensor& moment) {
      if (name == field.first) moment = field.second;
    });
  }
  return state;
}

struct ShareHolder {
  virtual ~ShareHolder() = default;
  virtual std::unique_ptr<optim::OptimizerParamState> whole(at::Device device) const = 0;
};

// The optimizer steps with it as with its own kind. Its save() gets the whole state from it, so
// torch::save() needs to know nothing of shares.
template <typename State>
struct SharedState final : State, ShareHolder {
  explicit SharedState(OptimizerState::Entry entry)
      : State(state_from<State>(entry.fields)), share(std::move(entry.share)) {}

  std::unique_ptr<optim::OptimizerParamState> whole(at::Device device) const override {
    return std::make_unique<State>(
        state_from<State>(share->whole(fields_of<State>(*this), device)));
  }

  using State::serialize;
  void serialize(torch::serialize::OutputArchive& archive) const override {
    whole(gpu)->serialize(archive);
  }

  std::shared_ptr<StateShare> share;
  at::Device gpu = at::kCPU;  // torch::load() puts a tensor where it was when it was saved.

 private:
  std::unique_ptr<optim::OptimizerParamState> clone() const override { return whole(gpu); }
};

template <typename Options>
std::string text_of(const Options& options) {
  std::string text;
  const auto add = [&text](std::string_view name, double value) {
    text += concat(text.empty() ? "" : " ", name, '=', format_number(value));
  };
  add("lr", options.lr());
  add("weight_decay", options.weight_decay());
  if constexpr (requires { options.betas(); }) {
    add("beta1", std::get<0>(options.betas()));
    add("beta2", std::get<1>(options.betas()));
  }
  if constexpr (requires { options.eps(); }) add("eps", options.eps());
  if constexpr (requires { options.momentum(); }) add("momentum", options.momentum());
  if constexpr (requires { options.dampening(); }) add("dampening", options.dampening());
  if constexpr (requires { options.alpha(); }) add("alpha", options.alpha());
  if constexpr (requires { options.lr_decay(); }) add("lr_decay", options.lr_decay());
  return text;
}

template <typename State, typename Options>
class LibTorchState final : public OptimizerState {
 public:
  explicit LibTorchState(optim::Optimizer& optimizer) : optimizer_(optimizer) {}

  bool is_elementwise() const override { return true; }

  std::string options() const override {
    std::string text;
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      text +=
          concat(text.empty() ? "" : " / ", text_of(static_cast<const Options&>(group.options())));
    }
    return text;
  }

  std::vector<Entry> read(std::span<const at::Tensor* const> parameters) const override {
    std::vector<Entry> entries(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const auto found = optimizer_.state().find(parameters[i]->unsafeGetTensorImpl());
      if (found == optimizer_.state().end() || !found->second) continue;
      const auto& state = static_cast<const State&>(*found->second);
      if (const auto* holder = dynamic_cast<const SharedState<State>*>(&state))
        entries[i].share = holder->share;
      entries[i].fields = fields_of(state);
    }
    return entries;
  }

  void write(const at::Tensor& parameter, Entry entry) override {
    auto& place = optimizer_.state()[parameter.unsafeGetTensorImpl()];
    if (!entry.share) {
      place = std::make_unique<State>(state_from<State>(entry.fields));
      return;
    }
    auto state = std::make_unique<SharedState<State>>(std::move(entry));
    state->gpu = parameter.device();
    place = std::move(state);
  }

  // Swapping the lists keeps the addresses of the parameters in them.
  at::Tensor step_on(std::span<const StandIn> stand_ins,
                     const std::function<at::Tensor()>& step) override {
    std::unordered_map<const void*, const at::Tensor*> shares;
    for (const StandIn& each : stand_ins)
      shares[each.parameter.unsafeGetTensorImpl()] = &each.share;
    std::vector<std::vector<at::Tensor>> lists;
    for (optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      std::vector<at::Tensor>& list = lists.emplace_back();
      for (const at::Tensor& parameter : group.params()) {
        const auto found = shares.find(parameter.unsafeGetTensorImpl());
        if (found != shares.end()) list.push_back(*found->second);
      }
      group.params().swap(list);
    }
    for (const StandIn& each : stand_ins) move_state(each.parameter, each.share);
    const auto restore = c10::make_scope_exit([&] {
      for (const StandIn& each : stand_ins) move_state(each.share, each.parameter);
      for (std::size_t i = 0; i < lists.size(); ++i)
        optimizer_.param_groups()[i].params().swap(lists[i]);
    });
    return step();
  }

 private:
  void move_state(const at::Tensor& from, const at::Tensor& to) {
    const auto found = optimizer_.state().find(from.unsafeGetTensorImpl());
    if (found == optimizer_.state().end()) return;
    std::unique_ptr<optim::OptimizerParamState> state = std::move(found->second);
    optimizer_.state().erase(found);
    optimizer_.state()[to.unsafeGetTensorImpl()] = std::move(state);
  }

  optim::Optimizer& optimizer_;
};

template <typename Base, typename State, typename Options>
std::unique_ptr<OptimizerState> state_if(optim::Optimizer& optimizer) {
  const std::string name = c10::demangle(typeid(optimizer).name());
  const std::string base = c10::demangle_type<Base>();
  if (name != base && name != concat("halay::Distributed<", base, '>')) return nullptr;
  return std::make_unique<LibTorchState<State, Options>>(optimizer);
}

}  // namespace

std::unique_ptr<OptimizerState> state_of_libtorch(optim::Optimizer& optimizer) {
  for (const auto make :
       {state_if<optim::SGD, optim::SGDParamState, optim::SGDOptions>,
        state_if<optim::Adam, optim::AdamParamState, optim::AdamOptions>,
        state_if<optim::AdamW, optim::AdamWParamState, optim::AdamWOptions>,
        state_if<optim::RMSprop, optim::RMSpropParamState, optim::RMSpropOptions>,
        state_if<optim::Adagrad, optim::AdagradParamState, optim::AdagradOptions>}) {
    if (auto state = make(optimizer)) return state;
  }
  return nullptr;
}

bool has_shares(const optim::Optimizer& optimizer) {
  return std::ranges::any_of(optimizer.state(), [](const auto& entry) {
    return dynamic_cast<const ShareHolder*>(entry.second.get()) != nullptr;
  });
}

void make_whole(optim::Optimizer& optimizer) {
  for (const optim::OptimizerParamGroup& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      if (const auto* holder = dynamic_cast<const ShareHolder*>(found->second.get()))
        found->second = holder->whole(parameter.device());
    }
  }
}

}  // namespace halay::detail
