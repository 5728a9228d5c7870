#include "runtime/backends/gpu/cuda/scratch.h"

#include <halay/cuda.h>

#include "runtime/backends/gpu/cuda/stream.h"

namespace halay::cuda {
namespace {

std::atomic<Lender> lender = nullptr;

}  // namespace

void set_lender(Lender allocate) noexcept {
  lender = allocate;
}

Scratch::~Scratch() {
  if (stream_ != nullptr && device_->try_select() == cudaSuccess) cudaStreamDestroy(stream_);
}

cudaStream_t Scratch::stream() {
  if (stream_ == nullptr) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
  }
  return stream_;
}

bool Scratch::drain() const {
  return stream_ == nullptr || cuda::drain(stream_);
}

std::shared_ptr<std::byte> Scratch::obtain(std::size_t bytes) {
  if (const Lender lend = lender) {
    LentMemory lent = lend(device_->index(), bytes);
    device_->record(static_cast<cudaStream_t>(lent.stream))->order(stream());
    return std::move(lent.memory);
  }
  void* address = nullptr;
  check(cudaMallocAsync(&address, bytes, stream()), "cudaMallocAsync");
  return {static_cast<std::byte*>(address), [self = shared_from_this()](std::byte* used) {
            self->device_->try_select();
            const IgnoreCaptures ignore_captures;
            cudaFreeAsync(used, self->stream_);
          }};
}

std::shared_ptr<std::byte> Scratch::allocate(std::size_t bytes,
                                             std::span<const std::byte> element) {
  bytes = std::max(bytes, element.size());
  std::shared_ptr<std::byte> memory = obtain(bytes);
  const auto set = [&](std::size_t at, std::size_t count) {
    check(cudaMemsetAsync(memory.get() + at, static_cast<int>(element[at]), count, stream_),
          "cudaMemsetAsync");
  };
  if (std::ranges::count(element, element.front()) == std::ssize(element)) {
    set(0, bytes);
    return memory;
  }
  // CUDA only sets bytes, and a copy from the host could wait for the device.
  for (std::size_t at = 0; at < element.size(); ++at) set(at, 1);
  for (std::size_t filled = element.size(); filled < bytes; filled *= 2) {
    check(cudaMemcpyAsync(memory.get() + filled, memory.get(), std::min(filled, bytes - filled),
                          cudaMemcpyDeviceToDevice, stream_),
          "cudaMemcpyAsync");
  }
  return memory;
}

}  // namespace halay::cuda
