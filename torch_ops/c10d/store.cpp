#include "torch_ops/c10d/store.h"

#include <dlfcn.h>
#include <halay/hooks.h>
#include <unistd.h>

#include <cstdint>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>
#include <utility>
#include <vector>

namespace halay::detail {
namespace {

// This library does not link Python.
bool has_python_ended() {
  const auto is_initialized = reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "Py_IsInitialized"));
  return is_initialized != nullptr && is_initialized() == 0;
}

class TorchStore final : public KeyValueStore {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}
  TorchStore(const TorchStore&) = delete;
  TorchStore& operator=(const TorchStore&) = delete;

  // A store may hold Python objects, which cannot be freed after the interpreter's end. And in a
  // fork, one that is a server would wait for a thread that is not there.
  ~TorchStore() override {
    if (has_python_ended() || getpid() != owner_) static_cast<void>(store_.release());
  }

  void set(const std::string& key, const std::string& value) override {
    store_->set(kPrefix + key, std::vector<std::uint8_t>(value.begin(), value.end()));
  }

  std::optional<std::string> find(const std::string& key) override {
    if (!store_->check({kPrefix + key})) return std::nullopt;
    const std::vector<std::uint8_t> value = store_->get(kPrefix + key);
    return std::string(value.begin(), value.end());
  }

 private:
  static constexpr const char* kPrefix = "halay/";

  c10::intrusive_ptr<c10d::Store> store_;
  const pid_t owner_ = getpid();
};

std::shared_ptr<KeyValueStore> open_tcp_store(const StoreAddress& address) {
  c10d::TCPStoreOptions options;
  options.port = static_cast<std::uint16_t>(address.port);
  options.isServer = address.is_server;
  options.waitWorkers = false;
  options.multiTenant = true;  // So that init_process_group can open the same port.
  options.timeout = Rendezvous().timeout;
  return adapt_store(c10::make_intrusive<c10d::TCPStore>(address.host, options));
}

[[maybe_unused]] const bool has_store_factory = []() noexcept {
  set_store_factory(open_tcp_store);
  return true;
}();

}  // namespace

std::shared_ptr<KeyValueStore> adapt_store(c10::intrusive_ptr<c10d::Store> store) {
  return std::make_shared<TorchStore>(std::move(store));
}

}  // namespace halay::detail
