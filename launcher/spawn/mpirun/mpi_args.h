#pragma once

#include <set>

#include "launcher/base/strings.h"
#include "support/environment.h"

namespace halay::launcher {

/// The user's own options for mpirun, less those that halayrun must carry out itself.
struct MpiArgs {
  StringList words;               ///< Spelled so that Open MPI 4 and 5 both take them.
  std::set<std::string> given;    ///< Their options and MCA parameters, without dashes.
  Variables variables;            ///< From -x NAME=VALUE, to keep those off the command line.
  std::set<std::string> exports;  ///< From every -x.
  std::string ssh_agent, ssh_args, folder;
  bool timestamps = false;
  bool moves_ranks = false;  ///< They may put ranks on other hosts than halayrun would.

  /// Takes the text of the flag `source`. Throws Failure.
  void add(const std::string& text, const std::string& source);

  /// "NAME" or "NAME=value".
  void add_export(const std::string& entry);
};

/// The words that a shell would make of `text`, except that no command is run. Throws Failure.
StringList split_like_shell(const std::string& text, const std::string& source);

}  // namespace halay::launcher
