#include "torch_ops/snapshot.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/impl/COW.h>

#include "torch_ops/launch.h"

namespace halay::detail {
namespace {

at::Tensor bytes_in(const c10::Storage& storage) {
  return tensor_on(storage, {static_cast<std::int64_t>(storage.nbytes())}, at::kByte);
}

// A template, since only later versions of LibTorch keep a copy-on-write hook beside the pointer.
template <typename Storage>
void point_at(Storage& storage, at::DataPtr memory) {
  if constexpr (requires { storage.clear_materializer(); }) storage.clear_materializer();
  storage.set_data_ptr_noswap(std::move(memory));
}

}  // namespace

bool owns_storage(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) return false;
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  return storage.resizable() && storage.nbytes() == tensor.nbytes() && tensor.numel() > 0 &&
         (c10::impl::cow::has_simple_data_ptr(storage) ||
          c10::impl::cow::is_cow_data_ptr(storage.data_ptr()));
}

at::Tensor tensor_on(const c10::Storage& storage, at::IntArrayRef sizes, at::ScalarType dtype) {
  at::Tensor tensor = at::empty({0}, at::device(storage.device()).dtype(dtype));
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

Snapshot::Snapshot(const at::Tensor& tensor) : origin_(tensor.unsafeGetTensorImpl()) {
  // Sharing a larger storage would make a write to any of its other views copy all of it.
  if (!owns_storage(tensor)) {
    bytes_ = plain_copy(tensor).storage();
    return;
  }
  bytes_ = c10::impl::cow::lazy_clone_storage(*tensor.storage().unsafeGetStorageImpl());
  version_ = tensor._version();
}

void Snapshot::drop(const at::Tensor& tensor) {
  const c10::Storage bytes = std::exchange(*this, {}).release();
  // While an op still reads the memory, a write would make LibTorch copy it on the default stream,
  // which is not ordered with the current one.
  if (!bytes || bytes.device().is_cpu() || bytes.use_count() == 1 || !tensor.defined() ||
      !tensor.has_storage() || tensor.storage().data() != bytes.data()) {
    return;
  }
  const c10::Storage copy = plain_copy(bytes_in(bytes)).storage();
  point_at(*tensor.storage().unsafeGetStorageImpl(), copy.set_data_ptr({nullptr, copy.device()}));
}

bool Snapshot::matches(const at::Tensor& tensor) const {
  if (tensor.unsafeGetTensorImpl() != origin_ || tensor.layout() != at::kStrided) return false;
  if (version_ && tensor._version() != *version_) return false;
  if (version_ && tensor.storage().data() == bytes_.data()) return true;
  // Merely asking for a writable pointer moves a tensor too, so the values decide.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return tensor.device() == bytes_.device() &&
         bytes_in((version_ ? tensor : plain_copy(tensor)).storage()).equal(bytes_in(bytes_));
}

}  // namespace halay::detail
