#pragma once

#include <halay/process_set.h>
#include <torch/data/samplers/base.h>

#include <memory>

namespace halay {

/// What becomes of the samples that do not divide among the ranks.
enum class Remainder : std::uint8_t {
  Drop,  ///< They are left out, other ones in each shuffled epoch. Shards are equal and disjoint.
  Pad,   ///< The first samples are used again, so shards are equal and none is left out.
  Keep,  ///< Each is used once, so shards may differ by one. For evaluation, or with join().
};

struct SamplerOptions {
  bool shuffle = true;
  std::uint64_t seed = 0;  ///< All ranks need the same.
  Remainder remainder = Remainder::Drop;
  ProcessSet process_set{};
};

/// Gives each rank its shard of a data set, in another order in each epoch. A data loader starts
/// the next epoch whenever it is iterated. It involves no other rank.
///
/// A loader takes its sampler away, so copies share their state: keep one to call set_epoch().
class DistributedSampler : public torch::data::samplers::Sampler<> {
 public:
  /// Throws InvalidArgument if dropping the remainder would leave nothing.
  explicit DistributedSampler(std::size_t samples, const SamplerOptions& options = {});

  /// Which epoch, from 0, the next iteration is, and how many of this rank's samples it skips.
  void set_epoch(std::uint64_t epoch, std::size_t skip = 0);

  /// This rank's samples in an epoch.
  std::size_t size() const;

  /// Starts the next epoch.
  void reset(std::optional<std::size_t> samples = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  /// The place after the last index that was handed out, from which the next iteration then goes
  /// on. A loader with workers asks ahead, so save between epochs, or use set_epoch().
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace halay
