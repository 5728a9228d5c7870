#pragma once

#include <atomic>
#include <string>

#include "timeline/record/events.h"

namespace halay::detail {

/// What only a language binding can tell the timeline. Both are called outside any lock, on the
/// script's thread, and only while a timeline runs.
struct ScriptInspector {
  /// The script's current file and line, or nothing.
  std::string (*find_place)();
  /// Describes the data loader that is being asked for a batch.
  void (*describe_loader)(timeline::Args& args);
};

/// Null without a binding.
std::atomic<const ScriptInspector*>& script_inspector();

}  // namespace halay::detail
