#include "torch_ops/elastic/sampler.h"

#include <halay/runtime.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <utility>

#include "support/text.h"
#include "torch_ops/data/order.h"

namespace halay::elastic {

Sampler::Sampler(std::size_t samples, const SamplerOptions& options)
    : shared_(std::make_shared<Shared>(
          Shared::Progress{samples, options.shuffle ? 1U : 0U, options.seed})) {}

void Sampler::record_batch(std::size_t batch_size) {
  Shared::Progress& progress = shared_->progress;
  const std::uint64_t left = progress.samples - progress.recorded;
  progress.recorded += std::min(std::min<std::uint64_t>(batch_size, left) * halay::size(), left);
}

std::uint64_t Sampler::epoch() const {
  return shared_->progress.epoch;
}

// A loop that starts each epoch with this call makes it again after a change of ranks.
void Sampler::set_epoch(std::uint64_t epoch) {
  if (epoch == shared_->progress.epoch) return;
  shared_->progress.epoch = epoch;
  shared_->progress.recorded = 0;
  shared_->shard.reset();
}

std::size_t Sampler::recorded() const {
  return shared_->progress.recorded;
}

std::size_t Sampler::size() const {
  const std::size_t ranks = halay::size();
  return (shared_->progress.samples - recorded() + ranks - 1) / ranks;
}

void Sampler::reset(std::optional<std::size_t> samples) {
  Shared::Progress& progress = shared_->progress;
  if (samples && *samples != progress.samples) {
    if (progress.recorded > 0) {
      throw Error(ErrorCode::InvalidUsage,
                  "the elastic sampler can change its number of samples only between epochs");
    }
    progress.samples = *samples;
  }
  const std::vector<std::size_t> order =
      detail::sample_order(progress.samples, progress.shuffles != 0, progress.seed, progress.epoch);
  const auto left = std::span(order).subspan(progress.recorded);
  const Place& place = runtime().place();
  std::vector<std::size_t>& shard = shared_->shard.emplace(size());
  for (std::size_t i = 0; i < shard.size(); ++i)
    shard[i] = left[(i * place.size + place.rank) % left.size()];
  shared_->handed_out = 0;
}

std::optional<std::vector<std::size_t>> Sampler::next(std::size_t batch_size) {
  if (!shared_->shard) reset();
  const auto left = std::span(*shared_->shard).subspan(shared_->handed_out);
  if (left.empty()) return std::nullopt;
  const auto batch = left.first(std::min(batch_size, left.size()));
  shared_->handed_out += batch.size();
  return std::vector(batch.begin(), batch.end());
}

void Sampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("epoch", c10::IValue(static_cast<std::int64_t>(epoch())));
  archive.write("recorded", c10::IValue(static_cast<std::int64_t>(recorded())));
}

void Sampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch, recorded;
  if (!archive.try_read("epoch", epoch) || !archive.try_read("recorded", recorded) ||
      !epoch.isInt() || !recorded.isInt()) {
    throw Error(ErrorCode::InvalidArgument, "the archive is not that of an elastic sampler");
  }
  Shared::Progress& progress = shared_->progress;
  if (recorded.toInt() < 0 || std::cmp_greater(recorded.toInt(), progress.samples)) {
    throw Error(ErrorCode::InvalidArgument,
                concat("the archive has ", recorded.toInt(),
                       " recorded samples, and the sampler only ", progress.samples));
  }
  progress.epoch = epoch.toInt();
  progress.recorded = recorded.toInt();
  shared_->shard.reset();
}

}  // namespace halay::elastic
