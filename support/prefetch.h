#pragma once

#include <cstddef>
#include <type_traits>

namespace halay {

/// Starts loading all of `object` into the core's cache, and does not wait. Calling it for many
/// objects before using any lets their cache misses overlap. A pointer is refused, since the
/// pointer itself would be loaded and not its target.
template <typename T>
  requires(!std::is_pointer_v<T>)
void prefetch(const T& object) {
  constexpr std::size_t kCacheLineBytes = 64;
  const auto* bytes = reinterpret_cast<const char*>(&object);
  for (std::size_t offset = 0; offset < sizeof(T); offset += kCacheLineBytes) {
    __builtin_prefetch(bytes + offset);
  }
}

}  // namespace halay
