#pragma once

// What MPI needs of its host. When it runs short, Open MPI crashes or hangs without saying why.

#include <dirent.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "runtime/core/launch_environment.h"

namespace halay {

std::string temporary_folder();

/// Shows other jobs that this rank is about to make its segment. Hold it while MPI starts.
using SegmentClaim = std::unique_ptr<DIR, int (*)(DIR*)>;

/// Tells Open MPI to keep this rank's segment with its temporary files, if /dev/shm is too small or
/// has a segment of another job that could get the same name. Variables that are set stay.
SegmentClaim place_mpis_shared_memory(const Job& job);

/// After MPI has started. Reserves the pages of Open MPI's segment that Halay's messages use, so
/// that a file system which fills up later cannot end the rank with SIGBUS.
void reserve_mpis_shared_memory();

/// What is wrong, unless this process can open `count` more files.
std::optional<std::string> lack_of_descriptors(int count);

/// With less room than this for temporary files, Open MPI cannot start even a small job.
inline constexpr std::uintmax_t kLeastTemporaryBytes = std::uintmax_t{256} << 10;

/// What is wrong, unless the folder for temporary files can take `bytes` more.
std::optional<std::string> lack_of_temporary_space(std::uintmax_t bytes);

}  // namespace halay
