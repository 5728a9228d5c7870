#pragma once

#include <functional>
#include <vector>

#include "runtime/transport/transport.h"

namespace halay {

/// A number for a range of tags in which this process has never received. Each member of a
/// subgroup chooses its own, so they need not agree. Throws Aborted when there is none left.
int reserve_subgroup_tags();

struct SubgroupMember {
  int rank;  ///< In the whole transport.
  int tags;  ///< What reserve_subgroup_tags() gave it.
};

/// A view of `whole` in which only `members` exist, and count from 0. This rank is member `own`. It
/// has the tags of one Group. Each check of its peers also calls `check`, which may throw.
std::shared_ptr<Transport> make_subgroup_transport(std::shared_ptr<Transport> whole,
                                                   std::vector<SubgroupMember> members, int own,
                                                   std::function<void()> check);

}  // namespace halay
