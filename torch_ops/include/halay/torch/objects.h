#pragma once

// Collectives on strings of any bytes, and on IValues, under the rules of collectives.h. An IValue
// is pickled: InvalidArgument is thrown for one that cannot be. Its tensors arrive on the CPU.

#include <ATen/core/ivalue.h>
#include <halay/torch/collectives.h>

#include <concepts>

namespace halay {

namespace detail {
HandleOf<std::string> broadcast_text(std::string_view text, int root,
                                     const BroadcastOptions& options);
HandleOf<std::vector<std::string>> allgather_text(std::string_view text,
                                                  const AllgatherOptions& options);
}  // namespace detail

/// Gives every rank the root's object. What the others pass only chooses the overload.
c10::IValue broadcast_object(const c10::IValue& object, int root = 0,
                             const BroadcastOptions& options = {});
HandleOf<c10::IValue> broadcast_object_async(const c10::IValue& object, int root = 0,
                                             const BroadcastOptions& options = {});

HandleOf<std::string> broadcast_object_async(const std::convertible_to<std::string_view> auto& text,
                                             int root = 0, const BroadcastOptions& options = {}) {
  return detail::broadcast_text(text, root, options);
}

std::string broadcast_object(const std::convertible_to<std::string_view> auto& text, int root = 0,
                             const BroadcastOptions& options = {}) {
  return synchronize(detail::broadcast_text(text, root, options));
}

/// The objects of all members, in their order. One that has joined gives None, or an empty string.
std::vector<c10::IValue> allgather_object(const c10::IValue& object,
                                          const AllgatherOptions& options = {});
HandleOf<std::vector<c10::IValue>> allgather_object_async(const c10::IValue& object,
                                                          const AllgatherOptions& options = {});

HandleOf<std::vector<std::string>> allgather_object_async(
    const std::convertible_to<std::string_view> auto& text, const AllgatherOptions& options = {}) {
  return detail::allgather_text(text, options);
}

std::vector<std::string> allgather_object(const std::convertible_to<std::string_view> auto& text,
                                          const AllgatherOptions& options = {}) {
  return synchronize(detail::allgather_text(text, options));
}

}  // namespace halay
