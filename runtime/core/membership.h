#pragma once

#include <halay/runtime.h>

#include "runtime/core/tree.h"

namespace halay {

/// Who is in the job, where, and with which settings.
struct Membership {
  Settings settings;  ///< Its `chunk_bytes` is the size that was chosen.
  Tree tree;
  Place place;
  std::string host_name;
  int machine;   ///< The lowest rank on this one, which pretended hosts share.
  double cores;  ///< See Runtime::cores().
  /// It writes into the timeline of another runtime, as a subgroup does.
  bool is_guest = false;
  bool is_subgroup = false;
};

}  // namespace halay
