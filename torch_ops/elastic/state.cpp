#include "torch_ops/elastic/state.h"

#include <c10/core/InferenceMode.h>
#include <c10/util/Type.h>
#include <halay/rounds.h>

#include <algorithm>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/elastic/generator_handler.h"
#include "torch_ops/elastic/sampler.h"
#include "torch_ops/elastic/transfer.h"
#include "torch_ops/elastic/walks/walks.h"
#include "torch_ops/ops/memory/spare_memory.h"
#include "torch_ops/optimizer/api/adasum_mark.h"
#include "torch_ops/optimizer/low_rank/libtorch_checkpoint.h"
#include "torch_ops/optimizer/watch/gradient_watcher.h"

namespace halay::elastic {
namespace {

using detail::Holding;
using detail::Walker;

struct ParameterLister final : Walker {
  void label(std::string_view /*name*/, std::string_view /*fact*/,
             std::int64_t /*number*/) override {}
  void parameter(const at::Tensor& tensor) override {
    if (seen.insert(tensor.unsafeGetTensorImpl()).second) parameters.push_back(tensor);
  }

  std::vector<at::Tensor> parameters;
  std::unordered_set<const void*> seen;
};

}  // namespace

void State::Impl::add(std::string name, std::string_view kind, detail::Walk walk,
                      std::shared_ptr<Handler> handler) {
  if (is_running_) {
    throw Error(
        ErrorCode::InvalidUsage,
        concat("elastic::State: add ", quote(name),
               " before run(), which syncs a newcomer before the training function starts"));
  }
  if (std::ranges::find(parts_, name, &Part::name) != parts_.end())
    throw Error(ErrorCode::InvalidArgument, concat("elastic::State has ", quote(name), " already"));
  if (handler) view->handlers.push_back(handler);
  parts_.push_back({std::move(name), kind, std::move(walk), std::move(handler)});
  is_saved_ = false;
}

void State::Impl::walk_parts(Walker& walker) const {
  for (const Part& part : parts_) {
    walker.label(part.name, part.kind);
    if (part.walk) part.walk(walker);
  }
}

detail::Walk State::Impl::whole() const {
  return [this](Walker& walker) { walk_parts(walker); };
}

// A newcomer will need the optimizers' state twice: live, and in its copy.
std::vector<std::size_t> State::Impl::expected_memory() const {
  std::vector<std::size_t> sizes;
  if (current_round() != 0) return sizes;
  for (const torch::optim::Optimizer* optimizer : optimizers) {
    for (const std::size_t bytes : detail::expected_state(*optimizer))
      sizes.insert(sizes.end(), 2, bytes);
  }
  return sizes;
}

// Tensors that are made in inference mode could not be trained afterwards.
void State::Impl::save() {
  const c10::InferenceMode trainable(false);
  snapshot_.save(whole());
  detail::keep_spare_memory(expected_memory());
  for (const Part& part : parts_) {
    if (part.handler) part.handler->save();
  }
  is_saved_ = true;
}

void State::Impl::restore() {
  if (!is_saved_) {
    throw Error(ErrorCode::InvalidUsage,
                "elastic::State: restore() needs a commit() after the last add()");
  }
  const c10::InferenceMode trainable(false);
  drop_gradients();
  snapshot_.restore(whole());
  for (const Part& part : parts_) {
    if (part.handler) part.handler->restore();
  }
}

void State::Impl::sync(bool holds_commit_of_root) {
  const c10::InferenceMode trainable(false);
  detail::transfer_state(runtime(), whole(), {.holds_same_commit = holds_commit_of_root});
  for (const Part& part : parts_) {
    if (part.handler) part.handler->sync();
  }
}

// Outside run(), nothing would recover from a failed vote, and a newcomer would vote alone.
void State::Impl::save_after_vote(bool is_commit) {
  if (!is_running_) {
    if (!is_elastic_job()) vote();
    if (is_commit) save();
    return;
  }
  const detail::CommitGate::Verdict verdict =
      gate_.vote(is_commit, [this] { return parameters(); });
  if (!verdict.saves) return;
  save();
  gate_.note_commit();
  if (verdict.changes.any) throw HostsUpdatedInterrupt();
}

std::vector<at::Tensor> State::Impl::parameters() const {
  ParameterLister lister;
  walk_parts(lister);
  return std::move(lister.parameters);
}

void State::Impl::drop_gradients() const {
  for (const at::Tensor& each : parameters()) detail::GradientWatcher::drop_gradient(each);
}

State::State() : impl_(std::make_unique<Impl>()) {}
State::~State() = default;

State& State::add(std::string name, torch::nn::Module& module) {
  impl_->add(std::move(name), "a module",
             [&module](Walker& walker) { detail::walk_module(walker, module); });
  return *this;
}

State& State::add(std::string name, torch::optim::Optimizer& optimizer) {
  auto walk = [&optimizer, uses_adasum = detail::adasum_mark_of(optimizer)](Walker& walker) {
    if (detail::low_rank_state_of(optimizer)) detail::refuse_elastic_low_rank();
    detail::walk_optimizer(walker, optimizer, walker.loads_same_commit() && *uses_adasum);
  };
  impl_->add(std::move(name), "an optimizer", std::move(walk));
  impl_->optimizers.push_back(&optimizer);
  return *this;
}

State& State::add(std::string name, DistributedOptimizer& optimizer) {
  return add(std::move(name), optimizer.optimizer());
}

State& State::add(std::string name, torch::optim::LRScheduler& scheduler) {
  impl_->add(std::move(name), "a scheduler",
             [&scheduler](Walker& walker) { detail::walk_scheduler(walker, scheduler); });
  return *this;
}

State& State::add(std::string name, torch::optim::ReduceLROnPlateauScheduler& scheduler) {
  impl_->add(std::move(name), "a plateau scheduler",
             [&scheduler](Walker& walker) { detail::walk_scheduler(walker, scheduler); });
  return *this;
}

State& State::add(std::string name, const Sampler& sampler) {
  // A newcomer whose data set has another size is refused, and not given indices beyond its end.
  const auto first_size = static_cast<std::int64_t>(sampler.shared_->progress.samples);
  impl_->add(std::move(name), "a sampler", [shared = sampler.shared_, first_size](Walker& walker) {
    walker.label({}, "samples:", first_size);
    walker.values(shared->progress);
    if (walker.loads()) shared->shard.reset();
  });
  return *this;
}

State& State::add(std::string name, const at::Generator& generator) {
  std::shared_ptr<Handler> handler = detail::make_generator_handler(generator, name);
  const std::string_view kind = generator.device().is_cpu() ? "a generator" : "a GPU's generator";
  impl_->add(std::move(name), kind, nullptr, std::move(handler));
  return *this;
}

State& State::add(std::string name, at::Tensor& tensor) {
  impl_->add(std::move(name), "a tensor",
             [&tensor](Walker& walker) { walker.tensor(tensor, Holding::Variable, at::Tensor()); });
  return *this;
}

State& State::add(std::string name, std::vector<at::Tensor>& tensors) {
  impl_->add(std::move(name), "a list of tensors", [&tensors](Walker& walker) {
    walker.tensors(tensors, Holding::Variable, at::Tensor());
  });
  return *this;
}

State& State::add(std::string name, std::shared_ptr<Handler> handler) {
  if (!handler)
    throw Error(ErrorCode::InvalidArgument,
                concat("elastic::State: the handler ", quote(name), " is null"));
  impl_->add(std::move(name), "a handler", nullptr, std::move(handler));
  return *this;
}

State& State::add_bytes(std::string name, const std::type_info& type, std::size_t unit,
                        Bytes bytes) {
  auto walk = [fact =
                   concat("of type ", c10::demangle(type.name()), ", in units of ", unit, " bytes"),
               bytes = std::move(bytes)](Walker& walker) {
    walker.label({}, fact);
    const std::size_t size = walker.pass(bytes(std::nullopt).size());
    walker.bytes(bytes(size));
  };
  impl_->add(std::move(name), "a value", std::move(walk));
  return *this;
}

void State::add_reset_callback(std::function<void()> callback) {
  if (!callback)
    throw Error(ErrorCode::InvalidArgument, "elastic::State: the reset callback is empty");
  impl_->reset_callbacks.push_back(std::move(callback));
}

void State::commit() {
  impl_->save_after_vote(/*is_commit=*/true);
}

void State::check_host_updates() {
  impl_->save_after_vote(/*is_commit=*/false);
}

void State::restore() {
  impl_->restore();
}

void State::sync() {
  impl_->sync(/*holds_commit_of_root=*/false);
}

}  // namespace halay::elastic
