#pragma once

#include <string>

namespace halay::launcher {

enum class Stream { Out, Err };

/// A piece of a rank's output.
struct Chunk {
  int rank;
  Stream stream;
  std::string bytes;
};

}  // namespace halay::launcher
