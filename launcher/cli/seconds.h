#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "support/clock.h"

namespace halay::launcher {

/// A number of seconds, which may have a fraction. Throws a Failure that names `source`.
Duration parse_seconds(const std::string& source, const std::string& text, bool allows_zero);

/// The same for `text`, which is the value of `flag`, or else for the first of `variables` that is
/// set.
std::optional<Duration> read_seconds(const char* flag, const std::optional<std::string>& text,
                                     std::initializer_list<const char*> variables,
                                     bool allows_zero);

}  // namespace halay::launcher
