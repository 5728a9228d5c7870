#pragma once

#include <halay/store.h>

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace halay::detail {

/// Torch's store as the runtime needs it. Its keys start with "halay/". The store may be a Python
/// object, and the result may be dropped on any thread, also after the interpreter has ended.
std::shared_ptr<KeyValueStore> adapt_store(c10::intrusive_ptr<c10d::Store> store);

}  // namespace halay::detail
