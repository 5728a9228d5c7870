#include <torch/nn/module.h>

#include "torch_ops/elastic/walks/private_member.h"
#include "torch_ops/elastic/walks/walks.h"

namespace halay::detail {
namespace {

using torch::nn::Module;

HALAY_EXPOSE_MEMBER(own_parameters, Module, parameters_, NamedTensors);
HALAY_EXPOSE_MEMBER(own_buffers, Module, buffers_, NamedTensors);
HALAY_EXPOSE_MEMBER(own_children, Module, children_,
                    torch::OrderedDict<std::string, std::shared_ptr<Module>>);

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion)
void walk_module(Walker& walker, Module& module) {
  // A failure may strike during an evaluation, and the training function then starts from its top.
  const bool is_training = walker.pass(module.is_training());
  if (is_training != module.is_training()) module.train(is_training);

  for (auto& item : own_parameters(module)) {
    at::Tensor& parameter = item.value();
    if (!parameter.defined()) continue;
    walker.label(item.key(), "a parameter");
    walker.parameter(parameter);
    walker.tensor(parameter, Holding::Registered, parameter);
    const bool is_trained = walker.pass(parameter.requires_grad());
    if (is_trained != parameter.requires_grad()) parameter.set_requires_grad(is_trained);
  }
  for (auto& item : own_buffers(module)) {
    if (!item.value().defined()) continue;
    walker.label(item.key(), "a buffer");
    walker.tensor(item.value(), Holding::Registered, item.value());
  }
  walker.label({}, "submodules:", std::ssize(own_children(module)));
  for (const auto& child : own_children(module)) {
    walker.label(child.key(), "a submodule");
    walk_module(walker, *child.value());
  }
}

}  // namespace halay::detail
