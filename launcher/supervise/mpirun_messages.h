#pragma once

#include "launcher/base/strings.h"

namespace halay::launcher {

/// A message of mpirun, its daemons or ssh, with the facts that it holds.
struct MpirunMessage {
  /// A rank, and its code or signal.
  struct End {
    int rank, number;
  };

  std::string text;
  bool is_redundant = false;  ///< It is harmless, or halayrun's last line says it better.
  std::string lost_host{};
  bool lacks_daemon = false;       ///< One could not be started, and its host is not said.
  bool is_hang_up = false;         ///< A rank has lost its connection to another.
  std::string link{};              ///< The hosts of that connection, if known: "a and b".
  std::optional<End> aborted{};    ///< By MPI_Abort.
  std::optional<End> killed{};     ///< By a signal, together with its supervisor.
  std::optional<End> unstarted{};  ///< Its supervisor could not be run. The code is a shell's.
};

/// Cuts mpirun's own output into messages: blocks between two lines of dashes, and single lines.
class MpirunMessageParser {
 public:
  std::vector<MpirunMessage> take(std::string_view bytes);

  /// Ends a block that is still open, and if the text `is_over` also its last line.
  std::vector<MpirunMessage> flush(bool is_over);

 private:
  std::string unread_, block_;
};

}  // namespace halay::launcher
