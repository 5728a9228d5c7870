#pragma once

// The functions of halay/torch/objects.h, on a given runtime.

#include <ATen/core/ivalue.h>
#include <halay/torch/collectives.h>

namespace halay::detail {

HandleOf<std::string> broadcast_text(Runtime& runtime, std::string_view text, int root,
                                     const BroadcastOptions& options);
HandleOf<std::vector<std::string>> allgather_text(Runtime& runtime, std::string_view text,
                                                  const AllgatherOptions& options);

HandleOf<c10::IValue> broadcast_pickled(Runtime& runtime, const c10::IValue& object, int root,
                                        const BroadcastOptions& options);
HandleOf<std::vector<c10::IValue>> allgather_pickled(Runtime& runtime, const c10::IValue& object,
                                                     const AllgatherOptions& options);

}  // namespace halay::detail
