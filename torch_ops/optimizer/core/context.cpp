#include "torch_ops/optimizer/core/context.h"

#include <cmath>
#include <map>
#include <mutex>

#include "support/text.h"
#include "torch_ops/optimizer/core/per_runtime.h"

namespace halay::detail {
namespace {

void require_option(bool holds, std::string_view rule) {
  if (!holds) throw Error(ErrorCode::InvalidArgument, concat("DistributedOptimizer: ", rule));
}

// How many optimizers a runtime has had, by process set and name.
struct OptimizerCounts {
  std::mutex mutex;
  std::map<std::pair<int, std::string>, int> by_name;
};

// Optimizers of one name are numbered, since an op that an earlier one sent may still be waiting.
std::string next_suffix(const Runtime& runtime, const OptimizerOptions& options) {
  const auto counts = state_of<OptimizerCounts>(runtime);
  const std::scoped_lock lock(counts->mutex);
  const int number = ++counts->by_name[{options.process_set.id(), options.name}];
  return (options.name.empty() ? "" : '#' + options.name) +
         (number == 1 ? "" : concat('#', number));
}

}  // namespace

OptimizerContext::OptimizerContext(Runtime& runtime, const OptimizerOptions& given)
    : runtime(runtime),
      options(given),
      set_id(set().id()),
      members(resolve_set(runtime, set()).ranks()),
      ranks(static_cast<int>(members.size())) {
  set_passes(options.backward_passes_per_step);
  const double factor = options.gradient_predivide_factor;
  require_option(options.op <= Adasum, "op must be Average, Sum or Adasum");
  require_option(options.compression <= Compression::Bf16, "the compression is unknown");
  require_option(std::isnormal(factor) && factor > 0,
                 "gradient_predivide_factor must be a positive number");
  require_option(factor == 1 || options.op == Average,
                 "only an Average has a gradient_predivide_factor");
  require_option(options.num_groups >= 0, "num_groups must not be negative");
  require_option(options.num_groups == 0 || options.groups.empty(),
                 "give num_groups or groups, not both");
  require_option(set_id >= 0, "the process set has been removed");
  for (int group = 0; group < std::ssize(given.groups); ++group) {
    for (const at::Tensor& parameter : given.groups[group]) {
      require_option(
          parameter.defined() && groups.emplace(parameter.unsafeGetTensorImpl(), group).second,
          concat("group ", group, " has a parameter that is undefined, or listed twice"));
    }
  }
  options.groups.clear();
  suffix = next_suffix(runtime, options);
}

void OptimizerContext::set_passes(std::optional<int> passes) {
  require_option(passes.value_or(1) > 0, "backward_passes_per_step must be at least 1");
  options.backward_passes_per_step = passes;
}

AllreduceOptions OptimizerContext::reduction(std::string_view stem) const {
  return {.name = op_name(stem),
          .op = options.op,
          .prescale = 1 / options.gradient_predivide_factor,
          .postscale = options.gradient_predivide_factor,
          .compression = options.compression,
          .process_set = set()};
}

at::ScalarType OptimizerContext::wire_type(at::ScalarType type) const {
  return compressed_type(type, options.compression);
}

std::uint64_t OptimizerContext::checksum() const {
  return hash_of(concat(name_of(options.op), ' ', format_number(options.gradient_predivide_factor),
                        ' ', static_cast<int>(options.compression), ' ', set_id, ' ',
                        options.sparse_as_dense));
}

}  // namespace halay::detail
