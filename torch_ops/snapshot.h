#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

/// A tensor's values at one moment, which stay as they are whatever happens to the tensor.
///
/// Version counters cannot tell whether a gradient was edited: LibTorch's own clipping writes
/// through `data()`, which has a counter of its own. So the snapshot shares the tensor's memory,
/// copy-on-write. That costs no copy, and any write moves the tensor away from it.
class Snapshot {
 public:
  Snapshot() = default;
  explicit Snapshot(const at::Tensor& tensor);

  /// Undefined in a default snapshot.
  const at::Tensor& values() const { return values_; }

  /// Whether `tensor` still is what the snapshot was taken of.
  bool matches(const at::Tensor& tensor) const;

 private:
  at::Tensor values_;
  const c10::TensorImpl* origin_ = nullptr;  // Only if the memory is shared. Never dereferenced.
  std::int64_t version_ = 0;
};

/// Whether `tensor` is all of its storage, and that storage came from an allocator.
bool owns_storage(const at::Tensor& tensor);

}  // namespace halay::detail
