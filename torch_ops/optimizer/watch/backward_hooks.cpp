#include "torch_ops/optimizer/watch/backward_hooks.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

namespace halay::detail {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;
using torch::dynamo::autograd::CompiledNodeArgs;

at::Tensor tensor_of(c10::TensorImpl* impl) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

// Null where torch::autograd::grad() only takes the gradient that arrives.
autograd::AccumulateGrad* running_accumulator() {
  auto* node = dynamic_cast<autograd::AccumulateGrad*>(autograd::get_current_node().get());
  if (node == nullptr) return nullptr;
  const auto* plan = autograd::get_current_graph_task_exec_info();
  if (plan == nullptr || plan->empty()) return node;
  const auto found = plan->find(node);
  return found != plan->end() && found->second.needed_ ? node : nullptr;
}

// DDP's hook is a lambda of its Reducer.
struct DdpHook : autograd::utils::LambdaPostHook {
  static bool is(const std::unique_ptr<autograd::FunctionPostHook>& hook) {
    const auto* lambda = dynamic_cast<const LambdaPostHook*>(hook.get());
    if (lambda == nullptr) return false;
    const std::string_view type = (lambda->*&DdpHook::fn_).target_type().name();
    return type.find("4c10d7Reducer") != std::string_view::npos;
  }
};

}  // namespace

struct BackwardHooks::After final : autograd::FunctionPostHook {
  After(std::shared_ptr<BackwardHooks> hooks, autograd::AccumulateGrad& node)
      : hooks(std::move(hooks)), node(node) {}

  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    if (hooks->in_use_) {
      hooks->after_accumulation(
          node.variable,
          node.post_hooks().size() > 1 && std::ranges::any_of(node.post_hooks(), DdpHook::is));
    }
    return outputs;
  }
  void compiled_args(CompiledNodeArgs& /*arguments*/) const override {}

  std::shared_ptr<BackwardHooks> hooks;
  autograd::AccumulateGrad& node;  // Which owns this.
};

struct BackwardHooks::Before final : autograd::FunctionPreHook {
  Before(std::shared_ptr<BackwardHooks> hooks, bool on_tensor)
      : hooks(std::move(hooks)), on_tensor(on_tensor) {}
  Before(const Before&) = delete;
  Before& operator=(const Before&) = delete;
  ~Before() override {  // NOLINT(bugprone-exception-escape): only if memory has run out.
    if (on_tensor) hooks->install_fallback();
  }

  variable_list operator()(const variable_list& gradients) override {
    autograd::AccumulateGrad* node = hooks->in_use_ ? running_accumulator() : nullptr;
    if (node == nullptr) return gradients;
    {
      const std::scoped_lock lock(hooks->accumulator_mutex_);
      const auto is_ours = [this](const auto& hook) {
        const auto* after = dynamic_cast<const After*>(hook.get());
        return after != nullptr && after->hooks == hooks;
      };
      if (std::ranges::none_of(node->post_hooks(), is_ours)) {
        node->add_post_hook(std::make_unique<After>(hooks, *node));
      }
    }
    hooks->before_accumulation(node->variable);
    return gradients;
  }

  void compiled_args(CompiledNodeArgs& /*arguments*/) const override {
    if (hooks->in_use_) hooks->before_unseen_pass(tensor_of(hooks->parameter_));
  }

  std::shared_ptr<BackwardHooks> hooks;
  bool on_tensor;
};

// A user's first register_hook() removes all other hooks from the tensor. Until belong_to() puts
// ours back there, this keeps one on the parameter's accumulator instead.
struct BackwardHooks::FallbackHook {
  FallbackHook(const at::Tensor& parameter, std::shared_ptr<BackwardHooks> hooks)
      : accumulator(autograd::impl::grad_accumulator(parameter)) {
    accumulator->add_pre_hook(std::make_unique<Before>(std::move(hooks), /*on_tensor=*/false));
    hook = accumulator->pre_hooks().back().get();
  }
  FallbackHook(const FallbackHook&) = delete;
  FallbackHook& operator=(const FallbackHook&) = delete;
  ~FallbackHook() {
    std::erase_if(accumulator->pre_hooks(),
                  [this](const auto& each) { return each.get() == hook; });
  }

  // Its type differs between versions of LibTorch.
  decltype(autograd::impl::grad_accumulator(at::Tensor())) accumulator;
  const void* hook = nullptr;
};

std::shared_ptr<BackwardHooks> BackwardHooks::find(const at::Tensor& parameter) {
  const auto among = [](const auto& list) -> std::shared_ptr<BackwardHooks> {
    for (const auto& hook : list) {
      if (const auto* before = dynamic_cast<const Before*>(hook.get())) return before->hooks;
    }
    return nullptr;
  };
  const autograd::AutogradMeta* meta = autograd::impl::get_autograd_meta(parameter);
  if (meta == nullptr) return nullptr;
  if (auto hooks = among(meta->hooks_)) return hooks;
  const auto accumulator = autograd::impl::try_get_grad_accumulator(parameter);
  return accumulator ? among(accumulator->pre_hooks()) : nullptr;
}

void BackwardHooks::install(const at::Tensor& parameter) {
  parameter_ = parameter.unsafeGetTensorImpl();
  autograd::impl::materialize_autograd_meta(parameter)->hooks_.push_back(
      std::make_unique<Before>(shared_from_this(), /*on_tensor=*/true));
}

bool BackwardHooks::belong_to(const at::Tensor& parameter) {
  if (parameter_ != parameter.unsafeGetTensorImpl()) return false;
  if (fallback_) {
    install(parameter);
    fallback_.reset();
  }
  return true;
}

at::Tensor BackwardHooks::parameter() const {
  c10::TensorImpl* impl = parameter_;
  if (impl == nullptr || c10::raw::intrusive_ptr::use_count(impl) == 0) return {};
  return tensor_of(impl);
}

void BackwardHooks::set_in_use(bool in_use) {
  in_use_ = in_use;
  if (in_use || !fallback_) return;
  parameter_ = nullptr;
  fallback_.reset();
}

void BackwardHooks::install_fallback() {
  c10::TensorImpl* impl = parameter_.exchange(nullptr);
  if (!in_use_ || c10::raw::intrusive_ptr::use_count(impl) == 0) return;
  const at::Tensor parameter = tensor_of(impl);
  if (!parameter.requires_grad() || !parameter.is_leaf()) return;
  fallback_ = std::make_shared<FallbackHook>(parameter, shared_from_this());
  parameter_ = impl;
}

}  // namespace halay::detail
