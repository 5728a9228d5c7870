#pragma once

// Training that goes on when ranks come and go. A program that uses it also runs in a fixed job.

#include <ATen/core/Generator.h>
#include <halay/torch/optimizer.h>
#include <torch/data/samplers/base.h>

#include <concepts>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

namespace torch::optim {
class LRScheduler;
class ReduceLROnPlateauScheduler;
}  // namespace torch::optim

namespace halay::elastic {

/// Leaves the training function when ranks are to come or go. Let it pass: run() catches it.
class HostsUpdatedInterrupt : public std::exception {
 public:
  const char* what() const noexcept override { return "halay: the job's ranks are changing"; }
};

struct SamplerOptions {
  bool shuffle = true;
  std::uint64_t seed = 0;
};

/// Divides the samples of an epoch that have not been recorded among the present ranks, anew at
/// each iteration. All ranks get equally many, so fewer than size() samples of the last step are
/// repeats. It involves no other rank.
///
/// A loader takes its sampler away, so copies share their state. The loader must keep the order of
/// its batches, as it does by default, and may read ahead.
class Sampler : public torch::data::samplers::Sampler<> {
 public:
  explicit Sampler(std::size_t samples, const SamplerOptions& options = {});

  /// Says that every rank has trained on its next `batch_size` samples.
  void record_batch(std::size_t batch_size);

  /// Counts from 0. Going to another epoch forgets the recorded samples.
  std::uint64_t epoch() const;
  void set_epoch(std::uint64_t epoch);
  void next_epoch() { set_epoch(epoch() + 1); }

  /// How many of the epoch's samples all ranks together have recorded.
  std::size_t recorded() const;

  /// This rank's share of the others.
  std::size_t size() const;

  /// Starts an iteration, in the same epoch.
  void reset(std::optional<std::size_t> samples = std::nullopt) override;
  std::optional<std::vector<std::size_t>> next(std::size_t batch_size) override;

  /// The epoch and the recorded samples, for a checkpoint that any number of ranks can load.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 private:
  friend class State;
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

/// Keeps something in a State that State::add() does not take.
class Handler {
 public:
  virtual ~Handler() = default;

  /// Copies the value, or puts the last copy back. Neither may involve another rank.
  virtual void save() = 0;
  virtual void restore() = 0;

  /// Gives all ranks the value of rank 0. It may be cut off, so it must leave the copy alone.
  virtual void sync() = 0;
};

/// A value that is all in its own bytes, such as a number or a struct of numbers.
template <typename T>
concept PlainValue = std::is_trivially_copyable_v<T> && !std::is_const_v<T> &&
                     !std::is_pointer_v<T> && !ModulePointer<T>;

/// All that changes during training. It refers to the objects that are added, which must outlive
/// it, and keeps one copy of them, on their devices. All ranks add the same names in the same
/// order.
class State {
 public:
  State();
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State();

  /// Each throws InvalidArgument for a name in use, and InvalidUsage inside run().
  /// A module's parameters and buffers, which parameters are frozen, and its training mode.
  State& add(std::string name, torch::nn::Module& module);
  State& add(std::string name, ModulePointer auto& module) { return add(std::move(name), *module); }

  /// An optimizer's state and options. One that derives from none of LibTorch's six needs save()
  /// and load(), which each commit and restore then call.
  State& add(std::string name, torch::optim::Optimizer& optimizer);
  State& add(std::string name, DistributedOptimizer& optimizer);

  /// What LibTorch's class counts. The learning rates are the optimizer's.
  State& add(std::string name, torch::optim::LRScheduler& scheduler);
  State& add(std::string name, torch::optim::ReduceLROnPlateauScheduler& scheduler);

  State& add(std::string name, const Sampler& sampler);

  /// Newcomers get its state only if that is the same on all other ranks. Else each keeps its own.
  State& add(std::string name, const at::Generator& generator);

  /// Variables, which may be assigned to and may change their sizes.
  State& add(std::string name, at::Tensor& tensor);
  State& add(std::string name, std::vector<at::Tensor>& tensors);
  State& add(std::string name, std::string& text) { return add_list(std::move(name), text); }
  template <PlainValue T>
    requires(!std::same_as<T, bool>)
  State& add(std::string name, std::vector<T>& values) {
    return add_list(std::move(name), values);
  }
  template <PlainValue T>
  State& add(std::string name, T& value) {
    return add_bytes(std::move(name), typeid(T), sizeof(T), [&value](std::optional<std::size_t>) {
      return std::as_writable_bytes(std::span(std::addressof(value), 1));
    });
  }

  /// Handlers run after all else has been saved, restored or synced, in the order of their adding.
  State& add(std::string name, std::shared_ptr<Handler> handler);

  /// `callback` runs on the survivors of each change, with the new rank() and size(), before the
  /// sync. It must not involve other ranks.
  void add_reset_callback(std::function<void()> callback);

  /// Saves the state, as the place to go back to after a failure. Then, inside run(), it throws
  /// HostsUpdatedInterrupt if ranks are to come or go. All ranks must call it. In an elastic job, a
  /// call between a backward pass and its step is put off to the next call between two steps.
  void commit();

  /// The same, but it saves only if it throws.
  void check_host_updates();

  /// Goes back to the last commit, in place, and clears the parameters' gradients. It involves no
  /// other rank. Throws InvalidUsage if there is no commit, or if parameters have been added since.
  void restore();

  /// Gives all ranks the state of rank 0, in place. All ranks must call it. They throw Mismatch,
  /// with nothing changed, if they differ in names, types or the shapes of parameters.
  void sync();

 private:
  friend void run(State& state, const std::function<void()>& train);
  friend bool run(State& state, std::int64_t position, const std::function<void()>& train);

  // Gives a variable's bytes, after resizing it to so many if that is asked for.
  using Bytes = std::function<std::span<std::byte>(std::optional<std::size_t>)>;
  State& add_bytes(std::string name, const std::type_info& type, std::size_t unit, Bytes bytes);

  template <typename List>
  State& add_list(std::string name, List& list) {
    constexpr std::size_t kUnit = sizeof(typename List::value_type);
    const auto bytes_of_list = [&list](std::optional<std::size_t> bytes) {
      if (bytes) list.resize(*bytes / kUnit);
      return std::as_writable_bytes(std::span(list));
    };
    return add_bytes(std::move(name), typeid(List), kUnit, bytes_of_list);
  }

  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Syncs the state and calls `train`, and does both again after each change of ranks, until `train`
/// has returned on all. After a failure it first restores the state. Errors that other ranks would
/// not cure pass through. All ranks must call it, and run no collective before it.
///
/// On a worker that the job no longer needs, it calls exit(0). A newcomer can join only in the
/// job's first call of this form, and gets InvalidUsage in any other.
void run(State& state, const std::function<void()>& train);

/// For a program that calls run() several times. `position` says which call this is, as an epoch
/// does. It must be the same on all ranks, and rise from call to call. On a newcomer, a call that
/// the job has finished returns false at once, and ops are refused until the next call.
bool run(State& state, std::int64_t position, const std::function<void()>& train);

/// The first form, for a function with a result.
template <std::invocable Train>
  requires(!std::is_void_v<std::invoke_result_t<Train&>>)
auto run(State& state, Train train) {
  std::optional<std::decay_t<std::invoke_result_t<Train&>>> result;
  run(state, [&] { result.emplace(train()); });
  return std::move(*result);
}

}  // namespace halay::elastic
