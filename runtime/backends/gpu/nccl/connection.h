#pragma once

#include <nccl.h>

#include <span>

#include "runtime/backends/gpu/cuda/device.h"
#include "runtime/backends/gpu/nccl/launch_thread.h"
#include "runtime/collectives/batch.h"
#include "runtime/transport/allgather.h"

namespace halay::cuda {

/// An NCCL communicator on one stream. The rank's device must be current for every call. None
/// blocks, and settled() throws Aborted if NCCL has failed.
///
/// The communicator itself is a blocking one, whose calls run on a LaunchThread, since a
/// nonblocking one makes a thread for each call. NCCL_COMM_BLOCKING=0 overrides that inside NCCL.
///
/// A world of one only copies, so it is spared NCCL's start and memory.
class Connection {
 public:
  /// `members` must outlive it. `wake` runs on another thread when settled() has news.
  Connection(const Channel& members, std::shared_ptr<Device> device, cudaStream_t stream,
             std::function<void()> wake);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;

  /// After all work has finished. Every rank must get here, or the others abort after 10 s.
  ~Connection();

  /// Goes on with the set-up, and says whether NCCL has queued all that was asked of it. Until it
  /// has, nothing else may go to NCCL or to its stream. Also reports asynchronous errors.
  bool settled();

  /// Without the reduction's scales, and only for a dtype that NCCL has.
  void all_reduce(const std::byte* send, std::byte* receive, std::size_t bytes,
                  const Reduction& reduction);
  void all_gather(const std::byte* send, std::byte* receive, std::size_t bytes_each);

  void reduce_scatter(const std::byte* send, std::byte* receive, std::size_t bytes_each,
                      const Reduction& reduction);

  /// Sends row i of `send` to rank i, and gets rank i's as row i of `receive`.
  void exchange_rows(const std::byte* send, std::byte* receive, std::size_t bytes_each);

  /// The same for the lanes of a scatter that only copies.
  void exchange(std::span<const Lane> outgoing, std::span<const Lane> incoming);

  /// Copies each lane from its source. NCCL merges the group into few launches.
  void broadcast(std::span<const Lane> lanes);

  /// Stops running kernels, whatever the other ranks do. Nothing may be called afterwards. False if
  /// NCCL has not let go in time, as when its kernels are queued behind work that is stuck.
  bool abort();

  int rank() const { return members_.rank(); }
  int size() const { return members_.size(); }

 private:
  struct Comm;

  void launch(std::function<void(Comm&)> call);
  std::optional<ncclUniqueId> exchange_id();
  void copy(const std::byte* from, std::byte* to, std::size_t bytes);

  const Channel& members_;
  std::shared_ptr<Device> device_;
  cudaStream_t stream_;
  std::optional<Allgather> ids_;  // Only the first rank gives one.
  std::shared_ptr<Comm> comm_;    // From when its set-up has started.
  std::optional<LaunchThread> thread_;
};

}  // namespace halay::cuda
