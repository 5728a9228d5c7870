#pragma once

#include <halay/runtime.h>

#include "torch_ops/optimizer/core/context.h"

namespace halay::detail {

/// A source of one distributed optimizer, which the other members can read whatever this rank is
/// doing. It answers until all members have destroyed theirs or the runtime ends, since one rank
/// may save long after the others are done. Then a thread of the runtime frees it. The destructor
/// waits for nobody.
class Exposed {
 public:
  /// All members that are not in join() must construct it at the same point, and it waits for them.
  /// `source` must own what it reads.
  Exposed(const OptimizerContext& context, std::string_view stem, Source source);

  /// The members that have constructed it.
  const std::vector<int>& ranks() const { return ranks_; }

  /// See Runtime::fetch(). `ranks` count in the job. Throws InvalidUsage after a shutdown.
  std::vector<std::string> fetch(std::span<const int> ranks, std::string_view question) const;

 private:
  Runtime* runtime_;       // Only valid while the next has an id.
  ProcessSet global_set_;  // Of that runtime.
  std::string name_;
  std::vector<int> ranks_;
  std::shared_ptr<void> hold_;
};

/// For the end of an interpreter, whose lock a tensor's release may take: waits for the sources
/// that are being freed, and frees no more.
void stop_freeing_sources();

}  // namespace halay::detail
