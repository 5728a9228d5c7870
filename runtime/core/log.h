#pragma once

#include <halay/settings.h>

#include <cstdio>
#include <string>

namespace halay {

/// Prints `message` if `level` reaches `threshold`, in one write so that ranks do not interleave.
inline void log(LogLevel threshold, LogLevel level, const std::string& message) {
  if (level < threshold) return;
  const std::string line = "halay: " + message + '\n';
  static_cast<void>(std::fwrite(line.data(), 1, line.size(), stderr));
}

}  // namespace halay
