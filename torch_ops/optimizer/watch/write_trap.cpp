#include "torch_ops/optimizer/watch/write_trap.h"

#include <c10/core/Storage.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

namespace halay::detail {

#if __has_include(<c10/core/StorageMaterializer.h>)

class WriteTrap::CowAllocator {};

void WriteTrap::prepare(const c10::Storage& storage) {
  if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) storage.mutable_data();
}

void WriteTrap::set() {
  c10::StorageImpl& storage = *storage_._unsafe_get_target();
  if (storage.has_materializer()) return;
  storage.set_materializer([](c10::StorageImpl* written) { on_write(*written, written->data()); });
}

void WriteTrap::clear() {
  c10::StorageImpl& storage = *storage_._unsafe_get_target();
  if (!c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) storage.clear_materializer();
}

#else

// Older versions call out before a write only to copy a storage that is copy-on-write, through its
// allocator. So the storage is made to look shared, and this allocator gives it its own memory back
// as the copy.
class WriteTrap::CowAllocator final : public c10::Allocator {
 public:
  explicit CowAllocator(c10::StorageImpl& storage)
      : storage_(storage),
        allocator_(storage.allocator()),
        resizable_(storage.resizable()),
        memory_(std::move(storage._mutable_data_ptr_no_checks())),
        share_(new c10::impl::cow::COWDeleterContext({memory_.get(), [](void*) {}}),
               c10::impl::cow::cow_deleter) {
    static_cast<c10::impl::cow::COWDeleterContext*>(share_.get())->increment_refcount();
    storage.set_data_ptr_noswap(
        {memory_.get(), share_.get(), c10::impl::cow::cow_deleter, memory_.device()});
    storage.set_allocator(this);
    storage.set_resizable(false);
  }

  static bool is_installed_on(const c10::StorageImpl& storage) {
    return dynamic_cast<const CowAllocator*>(storage.allocator()) != nullptr;
  }

  at::DataPtr give_back() {
    storage_.set_allocator(allocator_);
    storage_.set_resizable(resizable_);
    return std::move(memory_);
  }

  at::DataPtr allocate(std::size_t /*bytes*/) override {
    on_write(storage_, memory_.get());
    return give_back();
  }
  void copy_data(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) const override {}

 private:
  c10::StorageImpl& storage_;
  c10::Allocator* allocator_;
  bool resizable_;
  at::DataPtr memory_;
  std::unique_ptr<void, c10::DeleterFnPtr> share_;
};

void WriteTrap::prepare(const c10::Storage& storage) {
  if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr()) &&
      !CowAllocator::is_installed_on(*storage.unsafeGetStorageImpl())) {
    storage.mutable_data();
  }
}

void WriteTrap::set() {
  c10::StorageImpl& storage = *storage_._unsafe_get_target();
  if (!storage_.expired() && !CowAllocator::is_installed_on(storage))
    cow_allocator_ = std::make_unique<CowAllocator>(storage);
}

void WriteTrap::clear() {
  c10::StorageImpl& storage = *storage_._unsafe_get_target();
  if (!storage_.expired() && CowAllocator::is_installed_on(storage)) {
    storage.set_data_ptr_noswap(cow_allocator_->give_back());
  }
  cow_allocator_.reset();
}

#endif

WriteTrap::WriteTrap(const c10::Storage& storage) : storage_(storage.getWeakStorageImpl()) {}

WriteTrap::~WriteTrap() {
  clear();
}

}  // namespace halay::detail
