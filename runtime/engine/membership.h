#pragma once

#include <halay/runtime.h>

#include <optional>

#include "runtime/backends/chunk_size.h"
#include "runtime/core/tree.h"
#include "runtime/transport/mpi/communicator.h"

namespace halay {

/// Who is in the job, and on which terms.
struct Membership {
  Settings settings;
  Tree tree;
  Place place;
  std::string host_name;
  int machine;   ///< The lowest rank on this one, which pretended hosts share.
  double cores;  ///< See Runtime::cores().
  ChunkSizes chunks;
};

/// Every rank must call it. Takes the settings from the environment unless they are given. If any
/// rank's are bad, or ranks differ, all of them throw the same InvalidSetting.
Membership agree_on_membership(const mpi::Communicator& world,
                               const std::optional<Settings>& given);

/// Every rank must call it, with its own problem or none. Gives all of them the first problem, as
/// "rank 2: ...", or nothing.
std::string first_problem(const mpi::Communicator& world, const std::string& problem);

}  // namespace halay
