#pragma once

#include <string>

namespace halay {

/// What `halayrun --check-build` says about a library that is loaded on demand.
struct LibraryReport {
  bool is_usable;
  std::string text;  ///< Its version and its file, or else why there is none and what to do.
};

}  // namespace halay
