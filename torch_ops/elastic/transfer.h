#pragma once

#include <halay/runtime.h>

#include "torch_ops/elastic/walks/walker.h"

namespace halay::detail {

struct TransferOptions {
  int root = 0;
  ProcessSet among{};
  bool holds_same_commit = false;  ///< As the root. The walk learns that from its walker.
};

/// Gives all members the state of the root, whose record shapes their tensors. All must call it.
/// They throw Mismatch, with nothing changed, if their states differ in structure.
void transfer_state(Runtime& runtime, const Walk& walk, const TransferOptions& options = {});

}  // namespace halay::detail
