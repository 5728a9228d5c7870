#pragma once

#include <halay/settings.h>

#include <string>
#include <utility>
#include <vector>

namespace halay {

inline constexpr std::size_t kLeastTimelineBytes = 4096, kMostTimelineBytes = std::size_t{1} << 40;

/// Throws InvalidSetting if a field that the application set is out of range.
void check_settings(const Settings& settings);

/// The variables on which ranks must agree, with their values as text.
std::vector<std::pair<std::string, std::string>> shared_settings(const Settings& settings);

}  // namespace halay
