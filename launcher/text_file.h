#pragma once

#include <string>

namespace halay::launcher {

inline constexpr std::size_t kMostFileBytes = std::size_t{1} << 20;

/// A user's file as UTF-8 with "\n" for each line's end, and no byte order mark. `kind` is what
/// messages call it. Throws Failure if it cannot be read, is too large or is no text.
std::string read_text(const std::string& path, const std::string& kind);

}  // namespace halay::launcher
