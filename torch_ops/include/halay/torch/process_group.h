#pragma once

// Halay as a back end of torch.distributed. <halay/torch.h> does not include it.

#include <halay/runtime.h>
#include <torch/version.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace halay {

namespace dist {
class Communicator;
class Reconfiguration;
}  // namespace dist

/// One process group, for CPU and CUDA tensors. Its collectives pair up in the order of the calls.
/// Calls and their Work throw halay::Error. Safe to call from any number of threads.
class ProcessGroupHalay final : public c10d::Backend {
 public:
  using Timeout = std::chrono::milliseconds;
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using Result = c10::intrusive_ptr<c10d::Work>;
  using Pointer = c10::intrusive_ptr<ProcessGroupHalay>;

  /// A group of all ranks that the launcher has started, which must all call it. `timeout` limits
  /// each op.
  static Pointer create(Timeout timeout = kBackendDefaultTimeout);

  /// A group of the `size` processes that call it with the same store. The settings are by default
  /// those of the environment.
  static Pointer create(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                        Timeout timeout = kBackendDefaultTimeout,
                        const std::optional<Settings>& settings = {});

  /// A group that has no members until reconfigure(), and waits for nobody. It keeps the store.
  static Pointer create_reconfigurable(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                       int size, Timeout timeout = kBackendDefaultTimeout,
                                       const std::optional<Settings>& settings = {});

  /// A group of these ranks, which count as in the first group that create() made. Only they call
  /// it.
  Pointer new_group(const std::vector<int>& ranks, Timeout timeout = kBackendDefaultTimeout) const;

  explicit ProcessGroupHalay(std::shared_ptr<dist::Communicator> group);
  ProcessGroupHalay(std::shared_ptr<dist::Reconfiguration> reconfiguration, int rank, int size);

  // NOLINTBEGIN(readability-const-return-type, readability-identifier-naming): LibTorch's names.
  const std::string getBackendName() const override { return "halay"; }

  Result broadcast(Tensors& tensors, const c10d::BroadcastOptions& options = {}) override;
  Result allreduce(Tensors& tensors, const c10d::AllreduceOptions& options = {}) override;
  Result allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options = {}) override;
  Result allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& options = {}) override;
  Result reduce(Tensors& tensors, const c10d::ReduceOptions& options = {}) override;

  Result allgather(TensorLists& outputs, Tensors& inputs,
                   const c10d::AllgatherOptions& options = {}) override;
  Result allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                             const c10d::AllgatherOptions& options = {}) override;
  Result _allgather_base(at::Tensor& output, at::Tensor& input,
                         const c10d::AllgatherOptions& options = {}) override;
  Result allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::AllgatherOptions& options = {}) override;

  Result reduce_scatter(Tensors& outputs, TensorLists& inputs,
                        const c10d::ReduceScatterOptions& options = {}) override;
  Result _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                              const c10d::ReduceScatterOptions& options = {}) override;
  Result reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                         const c10d::ReduceScatterOptions& options = {}) override;

  Result gather(TensorLists& outputs, Tensors& inputs,
                const c10d::GatherOptions& options = {}) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  Result gather_single(at::Tensor& output, at::Tensor& input,
                       const c10d::GatherOptions& options = {}) override;
#endif
  Result scatter(Tensors& outputs, TensorLists& inputs,
                 const c10d::ScatterOptions& options = {}) override;

  Result alltoall(Tensors& outputs, Tensors& inputs,
                  const c10d::AllToAllOptions& options = {}) override;
  Result alltoall_base(at::Tensor& output, at::Tensor& input,
                       std::vector<std::int64_t>& output_splits,
                       std::vector<std::int64_t>& input_splits,
                       const c10d::AllToAllOptions& options = {}) override;

  Result send(Tensors& tensors, int peer, int tag) override;
  Result recv(Tensors& tensors, int peer, int tag) override;
  Result recvAnysource(Tensors& tensors, int tag) override;

  /// It also waits for this rank's earlier collectives.
  Result barrier(const c10d::BarrierOptions& options = {}) override;
  /// Its error always names all ranks that are missing.
  void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_all_ranks = false) override;

  void startCoalescing() override;
  Result endCoalescing() override;

  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<Options> getBackendOptions() override;

#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return reconfiguration_ != nullptr; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  /// All new members call it, while no other thread calls the group. It returns when they have met,
  /// and the old members' ops have then ended or failed.
  Result reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

  void setTimeout(Timeout timeout) override;
  void setSequenceNumberForGroup() override {}
  std::uint64_t getSequenceNumberForGroup() override;
  // NOLINTEND(readability-const-return-type, readability-identifier-naming)

  /// Fails every pending and later op of this group on all its ranks, and then shuts it down.
  void abort() override;

  /// Leaves the group, without waiting. Ops that are in flight still finish. Its memory and threads
  /// are freed once all its ranks have left, and the process's clean exit waits for that. The
  /// destructor calls it too.
  void shutdown() override;

 private:
  // A reconfigurable group has none at first. The second then throws.
  std::shared_ptr<dist::Communicator> find_group() const;
  std::shared_ptr<dist::Communicator> current() const;
  Timeout timeout() const;

  const std::shared_ptr<dist::Reconfiguration> reconfiguration_;
  mutable std::mutex mutex_;  // Guards the next.
  std::shared_ptr<dist::Communicator> group_;
};

}  // namespace halay
