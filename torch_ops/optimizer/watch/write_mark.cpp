#include "torch_ops/optimizer/watch/write_mark.h"

#include <ATen/EmptyTensor.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <mutex>
#include <unordered_map>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/memory/pool_allocator.h"
#include "torch_ops/optimizer/watch/write_trap.h"

namespace halay::detail {
namespace {

// Null if they are not in memory that Halay can read.
const at::TensorBase* values_in(const at::Tensor& tensor, at::Tensor& of_sparse) {
  if (!tensor.defined()) return nullptr;
  if (tensor.is_sparse()) {
    of_sparse = static_cast<const at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl())->values();
  }
  const at::Tensor& values = tensor.is_sparse() ? of_sparse : tensor;
  return has_memory(values) && values.numel() > 0 && !values._is_zerotensor() ? &values : nullptr;
}

std::pair<std::size_t, std::size_t> byte_range(const at::TensorBase& values) {
  const std::size_t begin = values.storage_offset() * values.itemsize();
  return {begin, begin + at::detail::computeStorageNbytes(values.sizes(), values.strides(),
                                                          values.itemsize())};
}

// On memory that it does not own.
at::Tensor bytes_at(const void* data, std::size_t bytes, at::Device device) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                   at::DataPtr(const_cast<void*>(data), device)),
      c10::computeDispatchKey(at::kByte, at::kStrided, device), caffe2::TypeMeta::Make<uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<std::int64_t>(bytes)});
  return tensor;
}

// The bytes of each of the elements of `like`, within those of its range.
at::Tensor elements_in(const at::Tensor& bytes, const at::TensorBase& like) {
  const auto size = static_cast<std::int64_t>(like.itemsize());
  at::DimVector sizes(like.sizes()), strides(like.strides());
  for (std::int64_t& stride : strides) stride *= size;
  sizes.push_back(size);
  strides.push_back(1);
  return bytes.as_strided(sizes, strides);
}

}  // namespace

Location::Location(const at::Tensor& tensor) {
  at::Tensor of_sparse;
  if (const at::TensorBase* values = values_in(tensor, of_sparse)) {
    storage_ = values->storage().getWeakStorageImpl();
    offset_ = values->storage_offset();
  } else if (tensor.defined()) {
    tensor_ = tensor.unsafeGetTensorImpl();
  }
}

bool Location::is_of(const at::Tensor& tensor) const {
  if (!storage_) return tensor_ == tensor.unsafeGetTensorImpl();
  at::Tensor of_sparse;
  const at::TensorBase* values = values_in(tensor, of_sparse);
  return values != nullptr && values->storage_offset() == offset_ &&
         values->storage().unsafeGetStorageImpl() == storage_->_unsafe_get_target();
}

// The marks on one storage, which gradients may share as views.
struct WriteMark::Storage {
  explicit Storage(const c10::Storage& storage)
      : key(storage.unsafeGetStorageImpl()), device(storage.device()), trap(storage) {}

  const c10::StorageImpl* key;
  at::Device device;
  WriteTrap trap;
  c10::SmallVector<WriteMark*, 1> marks;
  int expected_writes = 0;
};

struct WriteMark::Table {
  // Sets the trap if a mark needs it, and forgets a storage that is no longer of interest.
  void settle(Storage& storage) {
    if (storage.expected_writes > 0) return;
    if (storage.marks.empty()) {
      storages.erase(storage.key);
    } else {
      storage.trap.set();
    }
  }

  std::mutex mutex;  // Nothing that needs Python's GIL runs under it.
  using Key = const c10::StorageImpl*;
  std::unordered_map<Key, Storage, std::hash<Key>, std::equal_to<>,
                     PoolAllocator<std::pair<const Key, Storage>>>
      storages;
};

WriteMark::Table& WriteMark::table() {
  static auto* const instance = new Table;  // Never destroyed: optimizers may be static.
  return *instance;
}

void WriteTrap::on_write(c10::StorageImpl& storage, const void* data) {
  WriteMark::Table& table = WriteMark::table();
  const std::scoped_lock lock(table.mutex);
  const auto found = table.storages.find(&storage);
  if (found == table.storages.end()) return;
  for (WriteMark* mark : found->second.marks) mark->save_from(data);
}

void WriteMark::save_from(const void* data) {
  if (saved_.defined() || is_capturing(storage_->device)) return;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  saved_ = plain_copy(
      bytes_at(static_cast<const std::byte*>(data) + begin_, end_ - begin_, storage_->device));
}

void WriteMark::set(const at::Tensor& tensor) {
  clear();
  tensor_ = tensor.unsafeGetTensorImpl();
  location_ = Location(tensor);
  at::Tensor of_sparse;
  const at::TensorBase* values = values_in(tensor, of_sparse);
  const bool is_view = values != nullptr && values->nbytes() != values->storage().nbytes();
  if (!is_view && !tensor.is_inference()) version_ = tensor._version();
  if (values == nullptr) return;

  const c10::Storage& storage = values->storage();
  WriteTrap::prepare(storage);
  const std::scoped_lock lock(table().mutex);
  std::tie(begin_, end_) = byte_range(*values);
  storage_ = &table().storages.try_emplace(storage.unsafeGetStorageImpl(), storage).first->second;
  storage_->marks.push_back(this);
  table().settle(*storage_);
}

void WriteMark::clear() {
  if (std::exchange(tensor_, nullptr) == nullptr) return;
  location_ = {};
  version_.reset();
  if (storage_ == nullptr) return;
  const std::scoped_lock lock(table().mutex);
  saved_.reset();
  storage_->marks.erase(std::ranges::find(storage_->marks, this));
  if (storage_->marks.empty()) table().settle(*storage_);
  storage_ = nullptr;
}

void WriteMark::save() {
  const std::scoped_lock lock(table().mutex);
  if (storage_ != nullptr) save_from(storage_->key->data());
}

bool WriteMark::holds(const at::Tensor& tensor) const {
  if (!location_.is_of(tensor)) return false;
  if (version_ && tensor.unsafeGetTensorImpl() == tensor_ && tensor._version() != *version_) {
    return false;
  }
  std::unique_lock lock(table().mutex);
  const at::Tensor saved = saved_;
  lock.unlock();
  if (!saved.defined()) return true;

  at::Tensor of_sparse;
  const at::TensorBase& values = *values_in(tensor, of_sparse);
  if (byte_range(values) != std::pair(begin_, end_)) return false;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor now = bytes_at(values.const_data_ptr(), end_ - begin_, values.device());
  if (values.is_non_overlapping_and_dense()) return now.equal(saved);
  return elements_in(now, values).equal(elements_in(saved, values));
}

std::shared_ptr<void> WriteMark::expect_write(const at::Tensor& tensor) {
  at::Tensor of_sparse;
  const at::TensorBase* values = values_in(tensor, of_sparse);
  if (values == nullptr) return nullptr;
  const std::scoped_lock lock(table().mutex);
  const auto found = table().storages.find(values->storage().unsafeGetStorageImpl());
  if (found == table().storages.end()) return nullptr;
  Storage& storage = found->second;
  const auto [begin, end] = byte_range(*values);
  for (WriteMark* mark : storage.marks) {
    if (mark->begin_ < end && begin < mark->end_) mark->save_from(values->storage().data());
  }
  ++storage.expected_writes;
  storage.trap.clear();
  return {&storage, [](Storage* written) {
            const std::scoped_lock ending(table().mutex);
            --written->expected_writes;
            table().settle(*written);
          }};
}

}  // namespace halay::detail
