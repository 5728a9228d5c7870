#pragma once

#include <string>

namespace halay::launcher {

inline constexpr std::size_t kMostFileBytes = std::size_t{1} << 20;

/// The text of a hostfile or config file, as read_text_file gives it. `kind` is what messages call
/// the file. Throws Failure if it cannot be read, is too large or is not text.
std::string read_text(const std::string& path, const std::string& kind);

}  // namespace halay::launcher
