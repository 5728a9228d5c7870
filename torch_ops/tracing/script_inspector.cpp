#include "torch_ops/tracing/script_inspector.h"

namespace halay::detail {

std::atomic<const ScriptInspector*>& script_inspector() {
  static constinit std::atomic<const ScriptInspector*> instance = nullptr;
  return instance;
}

}  // namespace halay::detail
