#include "launcher/cli/seconds.h"

#include <chrono>
#include <cstdlib>

#include "launcher/base/failure.h"
#include "runtime/core/launch_environment.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {

Duration parse_seconds(const std::string& source, const std::string& text, bool allows_zero) {
  char* end = nullptr;
  const double seconds = std::strtod(text.c_str(), &end);
  if (!text.empty() && *end == '\0' && (allows_zero ? seconds >= 0 : seconds > 0) && seconds <= 1e6)
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(seconds));
  throw Failure(kUsage, concat(source, " is ", quote(text), ", but must be a number of seconds ",
                               allows_zero ? "from 0" : "above 0,", " up to 1000000"));
}

std::optional<Duration> read_seconds(const char* flag, const std::optional<std::string>& text,
                                     std::initializer_list<const char*> variables,
                                     bool allows_zero) {
  if (text) return parse_seconds(flag, *text, allows_zero);
  for (const char* name : variables) {
    if (any_is_set({name})) return parse_seconds(name, variable(name), allows_zero);
  }
  return std::nullopt;
}

}  // namespace halay::launcher
