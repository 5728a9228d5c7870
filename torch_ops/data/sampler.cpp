#include <halay/runtime.h>
#include <halay/torch/sampler.h>
#include <torch/serialize/archive.h>

#include "support/text.h"
#include "torch_ops/data/order.h"

namespace halay {

struct DistributedSampler::State {
  struct Place {
    std::uint64_t epoch = 0;
    std::size_t position = 0;
  };

  SamplerOptions options;
  std::size_t rank, ranks;
  std::size_t samples = 0;
  Place upcoming{};                // Where the next reset() starts.
  std::optional<Place> current{};  // Since the last one.
  std::vector<std::size_t> shard{};

  // The job may have been started again with other ranks, as an elastic one is.
  void follow_job() {
    if (options.process_set.id() != 0 || !is_initialized()) return;
    rank = halay::rank();
    ranks = halay::size();
  }

  void resize(std::size_t count) {
    if (options.remainder == Remainder::Drop && count > 0 && count < ranks) {
      throw Error(ErrorCode::InvalidArgument,
                  concat("the sampler has ", count, " samples for ", ranks,
                         " ranks, and would drop them all; use Remainder::Pad or Remainder::Keep"));
    }
    samples = count;
  }

  std::size_t shard_size() const {
    if (options.remainder == Remainder::Drop) return samples / ranks;
    if (options.remainder == Remainder::Keep) return (samples + ranks - 1 - rank) / ranks;
    return (samples + ranks - 1) / ranks;
  }
};

DistributedSampler::DistributedSampler(std::size_t samples, const SamplerOptions& options)
    : state_(std::make_shared<State>(options, options.process_set.rank(),
                                     options.process_set.size())) {
  state_->resize(samples);
}

void DistributedSampler::set_epoch(std::uint64_t epoch, std::size_t skip) {
  state_->upcoming = {epoch, skip};
  state_->current.reset();
}

std::size_t DistributedSampler::size() const {
  state_->follow_job();
  return state_->shard_size();
}

void DistributedSampler::reset(std::optional<std::size_t> samples) {
  State& s = *state_;
  s.follow_job();
  s.resize(samples.value_or(s.samples));
  s.current = std::exchange(s.upcoming, {s.upcoming.epoch + 1, 0});
  const std::vector<std::size_t> order =
      detail::sample_order(s.samples, s.options.shuffle, s.options.seed, s.current->epoch);
  s.shard.resize(s.shard_size());
  for (std::size_t i = 0; i < s.shard.size(); ++i)
    s.shard[i] = order[(i * s.ranks + s.rank) % s.samples];
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  State& s = *state_;
  if (!s.current) reset();
  std::size_t& position = s.current->position;
  if (position >= s.shard.size()) return std::nullopt;
  const auto batch =
      std::span(s.shard).subspan(position, std::min(batch_size, s.shard.size() - position));
  position += batch.size();
  return std::vector(batch.begin(), batch.end());
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  const State& s = *state_;
  const State::Place place =
      s.current && s.current->position < s.shard.size() ? *s.current : s.upcoming;
  archive.write("epoch", c10::IValue(static_cast<std::int64_t>(place.epoch)));
  archive.write("position", c10::IValue(static_cast<std::int64_t>(place.position)));
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  c10::IValue epoch, position;
  if (!archive.try_read("epoch", epoch) || !archive.try_read("position", position) ||
      !epoch.isInt() || !position.isInt()) {
    throw Error(ErrorCode::InvalidArgument, "the archive is not that of a DistributedSampler");
  }
  set_epoch(epoch.toInt(), position.toInt());
}

}  // namespace halay
