#pragma once

// The variables that tell a rank of a job without MPI who it is.

#include <string>
#include <vector>

#include "launcher/hosts/host_list.h"

namespace halay::launcher {

struct RankPlace {
  std::string job, host;
  int rank = 0, size = 0, local_rank = 0, local_size = 0, cross_rank = 0, cross_size = 0;

  /// As "NAME=value": halayrun's own, and those that horovodrun sets with Gloo.
  StringList variables() const;
};

/// Those for each rank of the job `name` on `hosts`.
std::vector<StringList> variables_of_ranks(const std::string& name, const std::vector<Host>& hosts);

/// Unsets those, for a halayrun that such a rank has started.
void forget_variables_of_rank();

/// Unsets the variables by which a process would take itself for a rank of mpirun, srun or
/// torchrun. is_in_direct_job() relies on that.
void forget_other_launchers();

}  // namespace halay::launcher
