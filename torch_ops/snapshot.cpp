#include "torch_ops/snapshot.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/impl/COW.h>

namespace halay::detail {
namespace {

at::Tensor bytes_of(const at::Tensor& tensor) {
  return tensor.resolve_conj().resolve_neg().contiguous().view({-1}).view(at::kByte);
}

}  // namespace

bool owns_storage(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || !tensor.is_non_overlapping_and_dense()) return false;
  const c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  return storage.resizable() && storage.nbytes() == tensor.nbytes() && tensor.numel() > 0 &&
         (c10::impl::cow::has_simple_data_ptr(storage) ||
          c10::impl::cow::is_cow_data_ptr(storage.data_ptr()));
}

Snapshot::Snapshot(const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  // Sharing a larger storage would make a write to any of its other views copy all of it.
  if (!owns_storage(tensor)) {
    values_ = tensor.clone();
    return;
  }
  values_ = tensor._lazy_clone();
  origin_ = tensor.unsafeGetTensorImpl();
  version_ = tensor._version();
}

bool Snapshot::matches(const at::Tensor& tensor) const {
  if (!tensor.defined() || tensor.layout() != at::kStrided) return false;
  if (tensor.unsafeGetTensorImpl() == origin_) {
    if (tensor._version() != version_) return false;
    if (tensor.const_data_ptr() == values_.const_data_ptr()) return true;
  }
  // Merely asking for a writable pointer moves a tensor too, so the values decide.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return tensor.sizes() == values_.sizes() && tensor.device() == values_.device() &&
         bytes_of(tensor).equal(bytes_of(values_));
}

}  // namespace halay::detail
