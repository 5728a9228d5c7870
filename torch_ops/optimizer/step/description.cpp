#include "torch_ops/optimizer/step/description.h"

#include <array>
#include <map>

#include "torch_ops/optimizer/shard/divider.h"

namespace halay::detail {
namespace {

void add_gradients(const OptimizerContext& context, std::span<const Parameter> parameters,
                   timeline::Args& args) {
  // The first vote may come before any backward pass, as with a closure.
  const bool has_gradients = std::ranges::any_of(
      parameters, [](const Parameter& each) { return each.gradient().defined(); });
  std::map<std::array<std::int64_t, 3>, std::int64_t> shapes;
  std::int64_t wire_bytes = 0, sparse = 0;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& tensor = has_gradients ? parameter.gradient() : parameter.value();
    if (!tensor.defined() || tensor.is_nested() || tensor.numel() == 0) continue;
    if (!has_gradients && !tensor.requires_grad()) continue;
    if (tensor.layout() != at::kStrided && !context.options.sparse_as_dense) {
      ++sparse;
      continue;
    }
    const std::int64_t rows = tensor.dim() > 0 ? tensor.size(0) : 1;
    ++shapes[{rows, tensor.numel() / rows, tensor.element_size()}];
    const at::ScalarType wire_type = context.wire_type(tensor.scalar_type());
    wire_bytes += tensor.numel() * static_cast<std::int64_t>(c10::elementSize(wire_type));
  }
  timeline::List rows, columns, element_bytes, counts;
  for (const auto& [shape, count] : shapes) {
    rows.add(shape[0]);
    columns.add(shape[1]);
    element_bytes.add(shape[2]);
    counts.add(count);
  }
  args.add("rows", rows).add("columns", columns).add("element_bytes", element_bytes);
  args.add("counts", counts).add("wire_bytes", wire_bytes).add("sparse", sparse);
}

}  // namespace

timeline::Args describe_optimizer(const OptimizerContext& context, const LocalOptimizer& optimizer,
                                  const Exchange& exchange, std::span<const Parameter> parameters) {
  const std::string class_name = optimizer.class_name();
  timeline::Args args;
  args.add("name", context.options.name.empty() ? class_name : context.options.name);
  args.add("class", class_name).add("exchange", exchange.kind()).add("members", context.ranks);
  std::vector<bool> is_trained;
  for (const Parameter& each : parameters) is_trained.push_back(each.value().requires_grad());
  const bool overlap = std::ranges::any_of(find_overlaps(parameters, is_trained), std::identity());
  if (const std::optional<ShardingFit> fit = optimizer.sharding_fit(); fit && !overlap) {
    args.add("sharding", fit->is_elementwise ? "elements" : "tensors");
    args.add("step_hooks", fit->has_step_hooks ? 1 : 0);
  }
  add_gradients(context, parameters, args);
  return args;
}

}  // namespace halay::detail
