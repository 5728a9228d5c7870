#pragma once

#include <span>

#include "runtime/backends/gpu/cuda/device.h"

namespace halay::cuda {

/// Device memory that the runtime needs for single ops, and the stream on which it is filled. It
/// comes from the Lender, or else from CUDA's pool. Nothing here waits for the device, which must
/// be selected for every call.
class Scratch : public std::enable_shared_from_this<Scratch> {
 public:
  explicit Scratch(std::shared_ptr<Device> device) : device_(std::move(device)) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  cudaStream_t stream();

  /// See cuda::drain().
  bool drain() const;

  /// The point that the stream has reached.
  std::shared_ptr<Fence> mark() { return device_->record(stream()); }

  /// Full of copies of `element`. Any thread may drop it, once other streams are done with it.
  std::shared_ptr<std::byte> allocate(std::size_t bytes, std::span<const std::byte> element);

 private:
  std::shared_ptr<std::byte> obtain(std::size_t bytes);

  std::shared_ptr<Device> device_;
  cudaStream_t stream_ = nullptr;
};

}  // namespace halay::cuda
