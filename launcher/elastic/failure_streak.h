#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "launcher/base/failure.h"

namespace halay::launcher {

/// Why a round has failed.
struct Cause {
  std::string text;  ///< "rank 1 (node1) exited with code 3", without a full stop.
  int code;
  bool is_from_outside;  ///< As a kill is. Otherwise a retry is likely to repeat it.
};

/// Counts the rounds that fail without progress, so that no error is retried for ever.
class FailureStreak {
 public:
  /// A round has ended, in which the members have made so many `commits` after their sync. Returns
  /// why the job is to end, if it is.
  std::optional<Failure> take_round(std::int64_t commits, const std::optional<Cause>& cause);

  /// The first failure since the last commit.
  const std::optional<Cause>& first() const { return first_; }

 private:
  std::optional<Cause> first_;
  int failures_ = 0, errors_ = 0;
  int after_one_commit_ = 0;
};

}  // namespace halay::launcher
