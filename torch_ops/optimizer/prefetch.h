#pragma once

#include <cstddef>

namespace halay::detail {

/// A step pushes all that belongs to a parameter out of the core's cache. Fetching it for many
/// parameters at once lets the waits overlap.
template <typename T>
void prefetch(const T* object) {
  const auto* bytes = reinterpret_cast<const char*>(object);
  for (std::size_t at = 0; at < sizeof(T); at += 64) __builtin_prefetch(bytes + at);
}

}  // namespace halay::detail
