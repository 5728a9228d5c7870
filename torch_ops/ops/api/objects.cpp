// The public collectives on objects, which run on the process-wide runtime.

#include "torch_ops/ops/core/objects.h"

#include <halay/torch/objects.h>

namespace halay {

HandleOf<std::string> detail::broadcast_text(std::string_view text, int root,
                                             const BroadcastOptions& options) {
  return broadcast_text(runtime(), text, root, options);
}

HandleOf<std::vector<std::string>> detail::allgather_text(std::string_view text,
                                                          const AllgatherOptions& options) {
  return allgather_text(runtime(), text, options);
}

HandleOf<c10::IValue> broadcast_object_async(const c10::IValue& object, int root,
                                             const BroadcastOptions& options) {
  return detail::broadcast_pickled(runtime(), object, root, options);
}

c10::IValue broadcast_object(const c10::IValue& object, int root, const BroadcastOptions& options) {
  return synchronize(broadcast_object_async(object, root, options));
}

HandleOf<std::vector<c10::IValue>> allgather_object_async(const c10::IValue& object,
                                                          const AllgatherOptions& options) {
  return detail::allgather_pickled(runtime(), object, options);
}

std::vector<c10::IValue> allgather_object(const c10::IValue& object,
                                          const AllgatherOptions& options) {
  return synchronize(allgather_object_async(object, options));
}

}  // namespace halay
