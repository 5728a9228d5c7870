#pragma once

// Who has called the back end, as far as a language binding can tell.

#include <string>

namespace halay::dist {

/// Both run on the caller's thread.
struct CallSiteFinder {
  std::string (*find_place)();
  bool (*is_in_chaining_hook)();
};

/// `finder` must stay valid. Null for none.
void set_call_site_finder(const CallSiteFinder* finder);

/// The file and line of the user's script, or nothing.
std::string find_call_site();

/// Whether the caller is a communication hook of DDP whose callbacks may start collectives.
bool is_in_chaining_hook();

}  // namespace halay::dist
