#pragma once

#include "launcher/spawn/spawner.h"

namespace halay::launcher {

/// Cuts mpirun's own output into messages: blocks between two lines of dashes, and single lines.
class MpirunMessageParser {
 public:
  std::vector<SpawnerMessage> take(std::string_view bytes);

  /// Ends a block that is still open, and if the text `is_over` also its last line.
  std::vector<SpawnerMessage> flush(bool is_over);

 private:
  std::string unread_, block_;
};

}  // namespace halay::launcher
