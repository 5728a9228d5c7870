#include "launcher/cli/input_file.h"

#include "launcher/base/failure.h"
#include "support/text.h"
#include "support/text_file.h"

namespace halay::launcher {

std::string read_text(const std::string& path, const std::string& kind) {
  try {
    return read_text_file(path, kMostFileBytes);
  } catch (const TextFileError& error) {
    throw Failure(kUsage, concat("cannot read the ", kind, ' ', quote(path), ": ", error.what()));
  }
}

}  // namespace halay::launcher
