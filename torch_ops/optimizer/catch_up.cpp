#include "torch_ops/optimizer/catch_up.h"

#include <halay/torch/objects.h>
#include <halay/torch/replicas.h>
#include <torch/ordered_dict.h>

#include <map>
#include <sstream>

#include "runtime/common/text.h"
#include "runtime/engine/interruption.h"
#include "torch_ops/optimizer/agreement.h"
#include "torch_ops/optimizer/weight_sample.h"

namespace halay::detail {
namespace {

struct Optimizers {
  std::recursive_mutex mutex;  // Python's collector may end one at any time.
  std::vector<CatchUp*> all;
};

Optimizers& living_optimizers() {
  static auto* const instance = new Optimizers;  // Never destroyed: optimizers may be static.
  return *instance;
}

[[maybe_unused]] const bool catches_up = (set_after_join(CatchUp::after_join), true);

}  // namespace

CatchUp::CatchUp(const OptimizerContext& context, LocalOptimizer& optimizer, List list)
    : context_(context), optimizer_(optimizer), list_(std::move(list)) {
  const std::scoped_lock lock(living_optimizers().mutex);
  living_optimizers().all.push_back(this);
}

CatchUp::~CatchUp() {
  const std::scoped_lock lock(living_optimizers().mutex);
  std::erase(living_optimizers().all, this);
}

// The same on ranks whose optimizers correspond.
std::string CatchUp::key() const {
  std::uint64_t hash = mix(hash_of(context_.suffix), context_.set_id);
  for (const Parameter& parameter : list_()) {
    const at::Tensor& value = parameter.value();
    hash = mix(mix(mix(hash, hash_of(parameter.name)), shape_hash(value)), is_comparable(value));
  }
  return std::to_string(hash);
}

// Ranks may differ in which optimizers are alive, so each tells its own, with their votes.
void CatchUp::after_join(Runtime& joined) {
  if (!is_initialized() || &joined != &runtime() || size() == 1) return;
  const Uninterruptible all_are_here;
  const std::scoped_lock lock(living_optimizers().mutex);
  std::map<std::string, CatchUp*> own;
  std::string text;
  for (CatchUp* each : std::vector(living_optimizers().all)) {
    if (&each->context_.runtime != &joined || each->context_.set().id() < 0) continue;
    const std::string key = each->key();
    own[key] = each;
    text += concat(key, ' ', each->votes_.exchange(0), ' ');
  }

  std::map<std::string, std::map<int, std::uint64_t>> votes;
  const std::vector<std::string> texts = allgather_object(text, {"halay.join.optimizers"});
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    std::istringstream words(texts[rank]);
    for (std::string key; words >> key;) words >> votes[key][rank];
  }
  for (const auto& [key, optimizer] : own) {
    const std::map<int, std::uint64_t>& counts = votes[key];
    if (std::ssize(counts) != optimizer->context_.ranks) continue;
    const auto count_of = [](const auto& entry) { return entry.second; };
    const auto newest = std::ranges::max_element(counts, {}, count_of);
    if (std::ranges::min_element(counts, {}, count_of)->second == newest->second) continue;
    optimizer->copy_from(newest->first);
  }
}

// If the state cannot be copied, the user may know how to, and else the replica check will tell.
void CatchUp::copy_from(int root) {
  NamedTensors weights;
  for (const Parameter& parameter : list_()) {
    if (!is_comparable(parameter.value())) continue;
    weights.insert(std::to_string(weights.size()), parameter.value());
  }
  try {
    broadcast_parameters(weights, root, {context_.op_name("optimizer.weights"), context_.set()});
    optimizer_.broadcast_state(root, {context_.op_name("optimizer.state"), context_.set()});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::InvalidArgument && error.code() != ErrorCode::Mismatch) throw;
    if (rank() != root) return;
    context_.runtime.warn(
        concat("join() cannot bring the ranks that joined early up to date: ", error.reason()));
  }
}

}  // namespace halay::detail
