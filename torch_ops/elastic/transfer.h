#pragma once

#include <halay/runtime.h>

#include "torch_ops/elastic/walker.h"

namespace halay::detail {

/// Gives all ranks the state of rank 0, whose record shapes their tensors. All must call it. They
/// throw Mismatch, with nothing changed, if their states differ in structure. The walk learns from
/// its walker whether this rank `holds_same_commit` as rank 0.
void transfer_state(Runtime& runtime, const Walk& walk, bool holds_same_commit);

}  // namespace halay::detail
