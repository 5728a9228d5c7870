#pragma once

#include <halay/settings.h>

#include <string>
#include <utility>
#include <vector>

namespace halay {

inline constexpr std::size_t kLeastTimelineBytes = 4096, kMostTimelineBytes = std::size_t{1} << 40;

/// Like Settings::from_environment(), but from the runtime's copy, so that any thread may call it.
Settings settings_at_start();

/// HALAY_MPI_LIBRARY and HALAY_UCX_LIBRARY. They hold for the process, and so are no fields.
std::string mpi_library_setting();
std::string ucx_library_setting();

/// Throws InvalidSetting if a field that the application set is out of range.
void check_settings(const Settings& settings);

/// Throws InvalidSetting, naming `source`, if the variable HALAY_<name> cannot have this value.
void check_setting(std::string_view name, const std::string& value, const std::string& source);

/// The variables on which ranks must agree, with their values as text.
std::vector<std::pair<std::string, std::string>> shared_settings(const Settings& settings);

}  // namespace halay
