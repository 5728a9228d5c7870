#pragma once

#include <ATen/core/Tensor.h>

namespace halay::detail {

class WriteTrap;

/// Where a tensor's values lie. It holds neither the tensor nor its memory, so the user may free
/// or swap it.
class Location {
 public:
  Location() = default;
  explicit Location(const at::Tensor& tensor);

  bool is_of(const at::Tensor& tensor) const;

 private:
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage_;
  std::int64_t offset_ = 0;
  const void* tensor_ = nullptr;  // Stands in where there is no storage. Never dereferenced.
};

/// Tells whether a tensor has been changed since the mark was set.
///
/// Version counters alone cannot: LibTorch clips through `data()`, which has a counter of its own.
/// So the first writable access to the storage saves the values, and only then are any compared.
/// Until that, a mark costs no copy and no wait for a device. The tensor never moves.
class WriteMark {
 public:
  WriteMark() = default;
  WriteMark(const WriteMark&) = delete;
  WriteMark& operator=(const WriteMark&) = delete;
  ~WriteMark() { clear(); }

  void set(const at::Tensor& tensor);
  void clear();
  explicit operator bool() const { return tensor_ != nullptr; }

  /// Saves the values at once, so that writes which bypass LibTorch show too.
  void save();

  /// Whether `tensor` is the marked one, with the same values.
  bool holds(const at::Tensor& tensor) const;

  /// While the result lives, the marks on other parts of the tensor's storage save nothing.
  static std::shared_ptr<void> expect_write(const at::Tensor& tensor);

 private:
  friend class WriteTrap;
  struct Storage;
  struct Table;
  static Table& table();

  void save_from(const void* data);

  const void* tensor_ = nullptr;  // Never dereferenced.
  Location location_;
  std::optional<std::uint32_t> version_;  // Not of a view, whose neighbours share the counter.

  // These are guarded by the table's mutex, since any thread may write.
  Storage* storage_ = nullptr;
  std::size_t begin_ = 0, end_ = 0;  // In bytes.
  at::Tensor saved_;
};

}  // namespace halay::detail
