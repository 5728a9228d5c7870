#include "torch_ops/optimizer/core/context.h"

#include <halay/rounds.h>

#include <atomic>
#include <cmath>
#include <map>
#include <mutex>
#include <utility>

#include "support/text.h"
#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/core/per_runtime.h"

namespace halay::detail {
namespace {

void require_option(bool holds, std::string_view rule) {
  if (!holds) throw Error(ErrorCode::InvalidArgument, concat("DistributedOptimizer: ", rule));
}

void check_power_sgd(const OptimizerOptions& options) {
  require_option(options.compression.rank > 0, "the rank of power_sgd must be at least 1");
  require_option(options.compression.options.warm_up_steps >= 0,
                 "the warm_up_steps of power_sgd must not be negative");
  require_option(options.op != Adasum, "Adasum cannot use power_sgd, whose factors must add up");
  require_option(!options.sharded, "a sharded optimizer cannot use power_sgd");
}

// The factors of PowerSGD, and the gradients that it sends whole, travel as they are.
Compression compression_of_ops(const OptimizerOptions& options) {
  if (options.compression.kind == Compression::LowRank) return Compression::None;
  return options.compression;
}

// How many optimizers a runtime has had, by process set and label.
struct OptimizerCounts {
  struct Count {
    int last = 0;
    int last_for_good = 0;    // Those above it hold only until the next join.
    std::uint64_t joins = 0;  // When `last` was given out.
  };

  static inline std::atomic<std::uint64_t> jobs = 0;

  const std::uint64_t job = ++jobs;
  std::mutex mutex;
  std::map<std::pair<int, std::string>, Count> by_label;
};

// Optimizers of one label are numbered, since an op that an earlier one sent may still be waiting.
std::string next_suffix(const Runtime& runtime, int set_id, const std::string& label,
                        Numbering numbering) {
  const auto counts = state_of<OptimizerCounts>(runtime);
  const std::scoped_lock lock(counts->mutex);
  OptimizerCounts::Count& count = counts->by_label[{set_id, label}];
  const std::uint64_t joins = runtime.joins();
  if (std::exchange(count.joins, joins) != joins) count.last = count.last_for_good;
  const int number = ++count.last;
  if (numbering == Numbering::AtOnce) count.last_for_good = number;
  return label + (number == 1 ? "" : concat('#', number));
}

// Stands in for the number, and depends on no optimizer that has other parameters.
std::string label_by_contents(const std::string& name, const LocalOptimizer& optimizer) {
  std::vector<const at::Tensor*> parameters;
  optimizer.list_parameters(parameters);
  std::uint64_t hash = hash_of(concat(name, ' ', optimizer.class_name()));
  for (const at::Tensor* each : parameters) hash = mix(hash, hash_of(optimizer.name_of(*each)));
  return concat('@', std::hex, hash >> 32);
}

}  // namespace

OptimizerSettings::OptimizerSettings(const OptimizerOptions& given) : options(given) {
  set_passes(options.backward_passes_per_step);
  const double factor = options.gradient_predivide_factor;
  require_option(options.op <= Adasum, "op must be Average, Sum or Adasum");
  require_option(options.compression.kind <= Compression::LowRank, "the compression is unknown");
  if (options.compression.kind == Compression::LowRank) check_power_sgd(options);
  require_option(std::isnormal(factor) && factor > 0,
                 "gradient_predivide_factor must be a positive number");
  require_option(factor == 1 || options.op == Average,
                 "only an Average has a gradient_predivide_factor");
  require_option(!options.sharded || options.op != Adasum,
                 "Adasum cannot be sharded, since each rank takes a whole step");
  require_option(!options.sharded || !elastic::is_elastic_job(),
                 "an elastic job cannot be sharded, since a lost rank's share of the optimizer's "
                 "state would be lost with it");
  require_option(options.num_groups >= 0, "num_groups must not be negative");
  require_option(options.num_groups == 0 || options.groups.empty(),
                 "give num_groups or groups, not both");
  for (int group = 0; group < std::ssize(given.groups); ++group) {
    for (const at::Tensor& parameter : given.groups[group]) {
      require_option(
          parameter.defined() && groups.emplace(parameter.unsafeGetTensorImpl(), group).second,
          concat("group ", group, " has a parameter that is undefined, or listed twice"));
    }
  }
  options.groups.clear();
}

void OptimizerSettings::set_passes(std::optional<int> passes) {
  require_option(passes.value_or(1) > 0, "backward_passes_per_step must be at least 1");
  options.backward_passes_per_step = passes;
}

OptimizerContext::OptimizerContext(Runtime& runtime, const OptimizerSettings& settings,
                                   const LocalOptimizer& optimizer, Numbering numbering)
    : OptimizerSettings(settings),
      runtime(runtime),
      job(state_of<OptimizerCounts>(runtime)->job),
      live_set(resolve_set(runtime, set())),
      set_id(set().id()),
      members(live_set.ranks()),
      ranks(static_cast<int>(members.size())),
      numbering(numbering) {
  require_option(set_id >= 0, "the process set has been removed");
  if (numbering == Numbering::AtOnce) {
    take_number();
  } else {
    suffix =
        next_suffix(runtime, set_id, label_by_contents(options.name, optimizer), Numbering::AtOnce);
  }
  first_suffix = suffix;
}

// A rank that has joined has missed votes, and perhaps first ones. So all count anew after a join.
bool OptimizerContext::take_number() {
  const std::uint64_t joins = numbering == Numbering::AtOnce ? 0 : runtime.joins();
  if (std::exchange(numbered_after, joins) == joins) return false;
  suffix = next_suffix(runtime, set_id, options.name.empty() ? "" : '#' + options.name, numbering);
  return true;
}

AllreduceOptions OptimizerContext::reduction(std::string_view stem) const {
  return {.name = op_name(stem),
          .op = options.op,
          .prescale = 1 / options.gradient_predivide_factor,
          .postscale = options.gradient_predivide_factor,
          .compression = compression_of_ops(options),
          .process_set = set()};
}

at::ScalarType OptimizerContext::wire_type(at::ScalarType type) const {
  return compressed_type(type, compression_of_ops(options));
}

std::uint64_t OptimizerContext::checksum() const {
  return hash_of(concat(name_of(options.op), ' ', format_number(options.gradient_predivide_factor),
                        ' ', static_cast<int>(options.compression.kind), ' ', set_id, ' ',
                        options.sparse_as_dense, ' ', options.compression.rank, ' ',
                        options.compression.options.warm_up_steps));
}

}  // namespace halay::detail
