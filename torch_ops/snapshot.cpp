#include "torch_ops/snapshot.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/util/Logging.h>

#include <mutex>
#include <unordered_map>

#include "torch_ops/launch.h"

namespace halay::detail {
namespace {

at::Tensor bytes_in(const c10::Storage& storage) {
  return tensor_on(storage, {static_cast<std::int64_t>(storage.nbytes())}, at::kByte);
}

// LibTorch makes a copy on write with the storage's allocator, and a GPU's copies on the default
// stream, which is not ordered with the writer's. This one copies on the current stream.
class CopyingInOrder final : public c10::Allocator {
 public:
  /// Never destroyed, since a storage keeps its allocator.
  static CopyingInOrder* on(at::Device device) {
    static std::mutex mutex;
    static auto* const all = new std::unordered_map<at::Device, CopyingInOrder>;
    const std::scoped_lock lock(mutex);
    return &all->try_emplace(device, device).first->second;
  }

  explicit CopyingInOrder(at::Device device)
      : device_(device), usual_(c10::GetAllocator(device.type())) {}

  at::DataPtr allocate(std::size_t bytes) override {
    const c10::DeviceGuard guard(device_);
    return usual_->allocate(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return usual_->raw_deleter(); }

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    const auto view = [&](const void* address) {
      return bytes_in({c10::Storage::use_byte_size_t(), bytes,
                       at::DataPtr(const_cast<void*>(address), device_)});
    };
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    view(to).copy_(view(from));
  }

 private:
  at::Device device_;
  c10::Allocator* usual_;
};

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
  if (tensor.is_sparse()) {
    bytes_ = plain_copy(tensor._values()).storage();
    return;
  }
  // Sharing a larger storage would make a write to any of its other views copy all of it.
  if (!owns_storage(tensor)) {
    bytes_ = plain_copy(tensor).storage();
    return;
  }
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  bytes_ = c10::impl::cow::lazy_clone_storage(storage);
  if (!tensor.is_cpu()) storage.set_allocator(CopyingInOrder::on(tensor.device()));
  share_ = Share{tensor.storage().getWeakStorageImpl(), tensor._version()};
}

Snapshot& Snapshot::operator=(Snapshot&& other) noexcept {
  stop_sharing_if_lent();
  bytes_ = std::move(other.bytes_);
  share_ = std::move(other.share_);
  origin_ = other.origin_;
  return *this;
}

// Two threads must not give up the last two shares at once: LibTorch counts down before it locks,
// so one can free the lock that the other is about to take. An op that still has the bytes drops
// them on the runtime's thread, so the tensor gets memory of its own first.
void Snapshot::stop_sharing_if_lent() noexcept {
  if (!share_ || !bytes_ || bytes_.use_count() == 1) return;
  try {
    const auto storage = share_->storage.lock();
    if (storage && storage->data() == bytes_.data()) storage->mutable_data();
  } catch (const std::exception& error) {
    LOG(WARNING) << "halay: cannot copy a gradient that is on its way: " << error.what();
  }
}

bool Snapshot::matches(const at::Tensor& tensor) const {
  if (tensor.unsafeGetTensorImpl() != origin_) return false;
  if (share_ && tensor._version() != share_->version) return false;
  if (share_ && tensor.storage().data() == bytes_.data()) return true;
  // Merely asking for a writable pointer moves a tensor too, so the values decide.
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor values =
      share_ ? tensor : plain_copy(tensor.is_sparse() ? tensor._values() : tensor);
  return tensor.device() == bytes_.device() && bytes_in(values.storage()).equal(bytes_in(bytes_));
}

}  // namespace halay::detail
