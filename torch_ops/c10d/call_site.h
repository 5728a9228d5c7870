#pragma once

#include <string>

namespace halay::dist {

/// Who has called the back end.
struct CallSite {
  std::string place;  ///< The file and line of the user's script, or empty.
  /// A script's own code runs during backward, as a communication hook of DDP does.
  bool is_in_hook = false;
};

/// For a language binding. `finder` runs in each call, on the caller's thread.
void set_call_site_finder(CallSite (*finder)());

CallSite find_call_site();

}  // namespace halay::dist
