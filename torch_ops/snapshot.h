#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// A tensor's bytes at one moment, which stay as they are whatever happens to the tensor.
///
/// Version counters cannot tell whether a gradient was edited: LibTorch's own clipping writes
/// through `data()`, which has a counter of its own. So the snapshot shares the tensor's memory,
/// copy-on-write. That costs no copy, and any write moves the tensor away from it.
class Snapshot {
 public:
  Snapshot() = default;
  explicit Snapshot(const at::Tensor& tensor);
  Snapshot(Snapshot&&) = default;
  Snapshot& operator=(Snapshot&& other) noexcept;
  ~Snapshot() { stop_sharing_if_lent(); }

  explicit operator bool() const { return origin_ != nullptr; }

  /// The values, in their logical order if the tensor is plain.
  const c10::Storage& bytes() const { return bytes_; }
  c10::Storage release() && { return std::move(bytes_); }

  /// Whether `tensor` still is what the snapshot was taken of.
  bool matches(const at::Tensor& tensor) const;

 private:
  struct Share {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // The tensor's.
    std::int64_t version;
  };

  void stop_sharing_if_lent() noexcept;

  c10::Storage bytes_;
  std::optional<Share> share_;
  const c10::TensorImpl* origin_ = nullptr;  // Never dereferenced.
};

/// Whether `tensor` is all of its storage, and that storage came from an allocator.
bool owns_storage(const at::Tensor& tensor);

/// A contiguous tensor on the start of `storage`.
at::Tensor tensor_on(const c10::Storage& storage, at::IntArrayRef sizes, at::ScalarType dtype);

}  // namespace halay::detail
