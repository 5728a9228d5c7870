#include "torch_ops/recipe.h"

#include <cmath>

#include "runtime/common/text.h"

namespace halay::detail {
namespace {

void require_option(bool holds, const char* rule) {
  if (!holds) throw Error(ErrorCode::InvalidArgument, concat("DistributedOptimizer: ", rule));
}

}  // namespace

Recipe::Recipe(const OptimizerOptions& options)
    : reduction{.op = options.op,
                .prescale = 1 / options.gradient_predivide_factor,
                .postscale = options.gradient_predivide_factor,
                .compression = options.compression,
                .process_set = options.process_set},
      set(options.process_set.id()),
      ranks(options.process_set.size()),
      sparse_as_dense(options.sparse_as_dense),
      edits_between_passes(options.edits_between_passes) {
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
  require_option(set >= 0, "the process set has been removed");
}

void Recipe::set_passes(std::optional<int> count) {
  require_option(count.value_or(1) > 0, "backward_passes_per_step must be at least 1");
  passes = count;
}

std::uint64_t Recipe::checksum() const {
  return hash_of(concat(name_of(reduction.op), ' ', format_number(reduction.postscale), ' ',
                        static_cast<int>(reduction.compression), ' ', set, ' ', sparse_as_dense));
}

}  // namespace halay::detail
