#pragma once

#include <deque>

#include "runtime/backends/gpu/cuda/scratch.h"
#include "runtime/backends/gpu/gpu.h"

namespace halay::cuda {

/// What the back ends of a rank's process sets have in common.
struct SharedGpuState {
  const Settings& settings;
  std::function<void()> wake;
  std::shared_ptr<Device> device = std::make_shared<Device>();
  std::shared_ptr<Scratch> scratch = std::make_shared<Scratch>(device);
  std::atomic<const char*> backend_name = "";

  // NCCL's kernels wait for each other across ranks, so those of all sets must run in one order.
  std::deque<int> turns{};        ///< The set of each batch that waits for its turn.
  int last_set = -1;              ///< Whose turn it was last.
  std::size_t launching = 0;      ///< How many of its batches are not on the device yet.
  std::shared_ptr<Event> last{};  ///< The end of the last batch that is.
};

/// See Gpu::open(). It selects the device on whichever thread calls.
std::unique_ptr<Backend> make_gpu_backend(SharedGpuState& shared, const Group& group,
                                          const Tree& tree, Channel members,
                                          std::unique_ptr<Backend> on_host);

}  // namespace halay::cuda
