#include "torch_ops/optimizer/replicas/join_sync.h"

#include <c10/core/InferenceMode.h>
#include <halay/hooks.h>
#include <torch/ordered_dict.h>

#include <map>
#include <mutex>
#include <sstream>

#include "support/text.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/core/per_runtime.h"
#include "torch_ops/optimizer/replicas/broadcast.h"
#include "torch_ops/optimizer/replicas/weight_sample.h"

namespace halay::detail {
namespace {

using Counts = std::map<int, std::uint64_t>;  // By rank.

[[maybe_unused]] const bool join_hook_is_set = []() noexcept {
  set_after_join(JoinSync::after_join);
  return true;
}();

}  // namespace

// The living optimizers of one runtime. The mutex is held while ops run, so runtimes that join at
// the same time must not share it.
struct JoinSync::Registry {
  std::recursive_mutex mutex;  // Python's collector may destroy an optimizer at any time.
  std::vector<JoinSync*> all;
};

JoinSync::JoinSync(const OptimizerContext& context, LocalOptimizer& optimizer, List list)
    : context_(context),
      optimizer_(optimizer),
      list_(std::move(list)),
      registry_(state_of<Registry>(context.runtime)) {
  const std::scoped_lock lock(registry_->mutex);
  registry_->all.push_back(this);
}

JoinSync::~JoinSync() {
  const std::scoped_lock lock(registry_->mutex);
  std::erase(registry_->all, this);
}

// The same on ranks whose optimizers correspond.
std::string JoinSync::key() const {
  std::uint64_t hash = mix(hash_of(context_.first_suffix), context_.set_id);
  for (const Parameter& parameter : list_()) {
    const at::Tensor& value = parameter.value();
    hash = mix(mix(mix(hash, hash_of(parameter.name)), shape_hash(value)), is_comparable(value));
  }
  return std::to_string(hash);
}

// Ranks may differ in which optimizers are alive, so each sends the keys of its own, with the
// number of votes that each has taken part in.
void JoinSync::after_join(Runtime& joined) {
  if (!joined.running() || joined.place().size == 1) return;
  const Uninterruptible uninterruptible;
  const auto registry = state_of<Registry>(joined);
  const std::scoped_lock lock(registry->mutex);
  const c10::InferenceMode state_stays_trainable(false);
  std::map<std::string, JoinSync*> own;
  std::string text;
  for (JoinSync* each : std::vector(registry->all)) {
    if (each->context_.set().id() < 0) continue;
    const std::string key = each->key();
    own[key] = each;
    text += concat(key, ' ', each->votes_.exchange(0), ' ');
  }

  std::map<std::string, Counts> votes;
  const std::vector<std::string> texts =
      synchronize(allgather_text(joined, text, {"halay.join.optimizers"}));
  for (int rank = 0; rank < std::ssize(texts); ++rank) {
    std::istringstream words(texts[rank]);
    for (std::string key; words >> key;) words >> votes[key][rank];
  }
  std::erase_if(own, [&](const auto& entry) {
    return std::ssize(votes[entry.first]) != entry.second->context_.ranks;
  });

  // Optimizers may share parameters, so all of one set copy from the rank that stayed longest.
  std::map<int, Counts> votes_in_set;
  for (const auto& [key, optimizer] : own) {
    for (const auto& [rank, count] : votes[key])
      votes_in_set[optimizer->context_.set_id][rank] += count;
  }
  const auto count_of = [](const Counts::value_type& entry) { return entry.second; };
  for (const auto& [key, optimizer] : own) {
    const int root =
        std::ranges::max_element(votes_in_set[optimizer->context_.set_id], {}, count_of)->first;
    const Counts& counts = votes[key];
    if (std::ranges::min_element(counts, {}, count_of)->second < counts.at(root))
      optimizer->copy_from(root);
  }
}

// A state that cannot be copied only causes a warning. The user may copy it in another way, and
// otherwise the replica check will report the difference.
void JoinSync::copy_from(int root) {
  NamedTensors weights;
  for (const Parameter& parameter : list_()) {
    if (!is_comparable(parameter.value())) continue;
    weights.insert(std::to_string(weights.size()), parameter.value());
  }
  try {
    broadcast_parameters(context_.runtime, weights, root,
                         {context_.early_op_name("optimizer.weights"), context_.set()});
    optimizer_.broadcast_state(context_.runtime, root,
                               {context_.early_op_name("optimizer.state"), context_.set()});
  } catch (const Error& error) {
    if (error.code() != ErrorCode::InvalidArgument && error.code() != ErrorCode::Mismatch) throw;
    if (context_.rank() != root) return;
    context_.runtime.warn(
        concat("join() cannot bring the ranks that joined early up to date: ", error.reason()));
  }
}

}  // namespace halay::detail
