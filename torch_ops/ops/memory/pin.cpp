#include "torch_ops/ops/memory/pin.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <halay/shared_memory.h>
#include <pthread.h>

#include <array>
#include <mutex>

#include "torch_ops/ops/memory/block_cache.h"

namespace halay::detail {

// A hash table of the pins, by their keys. It is intrusive, since allocating a node for each pin
// would take a tenth of a small op's time.
class Pin::Table {
 public:
  static Table& get() {
    static auto* const instance = new Table;  // Never destroyed: tensors may be static.
    return *instance;
  }

  // False if the memory has no pin that could free it later.
  bool leave_to_pins(const void* data) {
    const std::scoped_lock lock(mutex);
    Pin* pin = find(data);
    if (pin != nullptr) pin->must_release_ = true;
    return pin != nullptr;
  }

  Pin* find(const void* key) {
    Pin* pin = chain_of(key);
    while (pin != nullptr && pin->key_ != key) pin = pin->next_;
    return pin;
  }

  void add(Pin& pin) { pin.next_ = std::exchange(chain_of(pin.key_), &pin); }

  void remove(Pin& pin) {
    Pin** link = &chain_of(pin.key_);
    while (*link != &pin) link = &(*link)->next_;
    *link = pin.next_;
  }

  const c10::DeleterFnPtr default_deleter = c10::GetDefaultCPUAllocator()->raw_deleter();
  std::mutex mutex;

 private:
  static constexpr int kBits = 12;

  // A fork's child, such as a data loader's worker, frees tensors too.
  Table() {
    const auto unlock = [] { get().mutex.unlock(); };
    pthread_atfork([] { get().mutex.lock(); }, unlock, unlock);
  }

  Pin*& chain_of(const void* key) {
    return chains_[reinterpret_cast<std::uintptr_t>(key) * 0x9e3779b97f4a7c15 >> (64 - kBits)];
  }

  std::array<Pin*, std::size_t{1} << kBits> chains_{};
};

void Pin::free_unless_pinned(void* data) {
  if (!Table::get().leave_to_pins(data)) BlockCache::get().release(data);
}

void Pin::free_shared_unless_pinned(void* data) {
  if (!Table::get().leave_to_pins(data)) free_shared_memory(data);
}

void Pin::hold(const c10::Storage& storage) {
  storage_ = storage;
  if (c10::impl::cow::is_cow_data_ptr(storage.data_ptr())) storage.mutable_data();
  at::DataPtr& memory = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  data_ = memory.get();
  keeps_memory_ = data_ == nullptr;
  if (keeps_memory_) return;

  Table& table = Table::get();
  const std::scoped_lock lock(table.mutex);
  is_shared_memory_ = memory.get_deleter() == free_shared_unless_pinned;
  keeps_memory_ = is_shared_memory_ || memory.get_deleter() == free_unless_pinned ||
                  (memory.get_context() == data_ &&
                   memory.compare_exchange_deleter(table.default_deleter, free_unless_pinned));
  if (!keeps_memory_ && storage.resizable()) {
    storage.unsafeGetStorageImpl()->set_resizable(false);
    must_release_ = true;
  }
  key_ = keeps_memory_ ? data_ : storage.unsafeGetStorageImpl();
  table.add(*this);
}

bool Pin::end() {
  if (data_ == nullptr) return true;
  std::unique_lock lock(Table::get().mutex);
  if (!stayed_) stayed_ = storage_.data() == data_;
  leave(lock);
  return *stayed_;
}

Pin::~Pin() {
  if (data_ == nullptr || stayed_) return;
  std::unique_lock lock(Table::get().mutex);
  leave(lock);
}

void Pin::leave(std::unique_lock<std::mutex>& lock) {
  if (key_ == nullptr) return;
  Table& table = Table::get();
  table.remove(*this);
  const void* key = std::exchange(key_, nullptr);
  if (!must_release_) return;
  if (Pin* successor = table.find(key)) {
    successor->must_release_ = true;
  } else if (is_shared_memory_) {
    lock.unlock();
    free_shared_memory(data_);
  } else if (keeps_memory_) {
    lock.unlock();
    BlockCache::get().release(data_);
  } else {
    storage_.unsafeGetStorageImpl()->set_resizable(true);
  }
}

}  // namespace halay::detail
