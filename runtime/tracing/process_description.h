#pragma once

#include "runtime/core/membership.h"
#include "timeline/record/events.h"

namespace halay {

/// What a timeline says of a rank before its events: its job, its host and its cores.
timeline::Args describe_process(const Membership& membership);

}  // namespace halay
