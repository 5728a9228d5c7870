#include "launcher/elastic/failure_streak.h"

#include "support/text.h"

namespace halay::launcher {
namespace {

constexpr int kMostErrors = 3, kMostFailures = 10;

// A loop that commits before its step makes one commit in each round, also if it never advances.
constexpr int kMostAfterOneCommit = 20;

}  // namespace

std::optional<Failure> FailureStreak::take_round(std::int64_t commits,
                                                 const std::optional<Cause>& cause) {
  if (commits > 0) {
    first_.reset();
    failures_ = 0;
    errors_ = 0;
  }
  if (commits > 1) after_one_commit_ = 0;
  if (!cause) return std::nullopt;
  if (!first_) first_ = cause;
  ++failures_;
  if (!cause->is_from_outside) ++errors_;
  if (commits == 1) ++after_one_commit_;
  if (errors_ >= kMostErrors || failures_ >= kMostFailures) {
    return Failure(first_->code,
                   concat("giving up after ", failures_,
                          " failures with no commit between them. The first: ", first_->text, '.'));
  }
  if (after_one_commit_ < kMostAfterOneCommit) return std::nullopt;
  return Failure(
      cause->code,
      concat("giving up after ", after_one_commit_,
             " rounds that have failed after their first commit. The last: ", cause->text, '.'));
}

}  // namespace halay::launcher
