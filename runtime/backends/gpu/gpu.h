#pragma once

// All that the rest of the runtime knows of CUDA. no_cuda.cpp stands in where it is not built.

#include <halay/settings.h>

#include <functional>
#include <span>

#include "runtime/backends/backend.h"
#include "runtime/core/group.h"
#include "runtime/core/tree.h"
#include "runtime/transport/channel.h"

namespace halay {

/// A rank's one GPU, which the back ends of all its process sets share. No device is touched before
/// the first CUDA op, so it also works on a machine without a driver.
class Gpu {
 public:
  virtual ~Gpu() = default;

  /// The back end for one set's CUDA buffers. Thread-safe. This object, `group` and `tree` must
  /// outlive it.
  ///
  /// At the first batch, members compare their GPUs and choose NCCL, or else copies to the host,
  /// where `on_host` takes over. That must be a back end of its own, since it gets each batch when
  /// the device has delivered it, which is in no common order with CPU batches.
  virtual std::unique_ptr<Backend> open(const Group& group, const Tree& tree, Channel members,
                                        std::unique_ptr<Backend> on_host) = 0;

  /// The first call chooses the device; another one is an InvalidArgument. Thread-safe.
  virtual void bind(int device_index) = 0;

  /// Binds, and marks the point that `stream` has reached. Thread-safe.
  virtual std::shared_ptr<Fence> mark(int device_index, void* stream) = 0;

  /// The same after enter(), for a stream that was marked before, perhaps by another thread.
  virtual std::shared_ptr<Fence> mark_again(void* stream) = 0;

  /// Makes the rank's device, if it has one yet, that of the calling thread. The application's code
  /// for allocating and freeing would otherwise run on GPU 0.
  virtual void enter() noexcept = 0;

  /// Memory full of copies of `element`, with a fence in `ready` for when it is. A rank without a
  /// device takes the one that its local rank suggests.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, std::span<const std::byte> element,
                                              int local_rank,
                                              std::vector<std::shared_ptr<Fence>>& ready) = 0;

  /// True while NCCL is putting a batch on the device. No back end may be destroyed then.
  virtual bool is_launching() const = 0;

  /// See Runtime::gpu_backend(). Thread-safe.
  virtual std::string_view backend_name() const = 0;
};

/// Null in a build without CUDA. `settings` must outlive it. Any thread may call `wake`, when
/// a back end can make progress.
std::unique_ptr<Gpu> make_gpu(const Settings& settings, const std::function<void()>& wake);

/// What this process finds, without making a context on any GPU.
struct CudaInventory {
  std::string version{};  ///< Empty in a build without CUDA.
  std::string driver{};   ///< The newest CUDA that the driver supports. Empty without one.
  std::vector<std::string> gpus{};
  std::string problem{};  ///< Why there are none.
};
CudaInventory take_cuda_inventory();

}  // namespace halay
