#pragma once

#include <halay/rounds.h>

#include <cstdint>
#include <optional>

namespace halay::detail {

/// Puts off a commit that falls between a backward pass and its optimizer's step. No state has the
/// gradients, so going on from there would lose the samples that they hold. Each round needs a new
/// one.
class CommitGate {
 public:
  struct Verdict {
    bool saves = false;
    elastic::Changes changes;
  };

  /// A collective, for commit() or else for check_host_updates().
  Verdict vote(bool is_commit);

 private:
  bool must_wait();

  bool owes_commit_ = false;
  std::optional<std::uint64_t> waits_since_;  // GradientWatcher::count_exchanges() at that time.
};

}  // namespace halay::detail
