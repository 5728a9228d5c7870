#include "launcher/elastic/round.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <utility>

#include "support/text.h"

namespace halay::launcher {
namespace {

// Workers that were started together join together, unless some take this much longer.
constexpr Duration kSameStart = std::chrono::seconds(1), kTimeToGather = std::chrono::seconds(10);

}  // namespace

// `finished` and `failure` exclude each other, so that finish() returns on all members or on none.
void Round::count_finishes(const Workers& training) {
  if (training.empty() || std::ssize(training) != size || !failure.empty()) return;
  finished = std::max(finished, std::ranges::min(training, {}, &Worker::finishes)->finishes);
}

std::optional<Failure> Round::judge_end(const Workers& training, bool has_members) const {
  const auto waits = [&](const Worker* worker) { return worker->finishes > finished; };
  const bool is_missed =
      first_enlisted_at || (std::ssize(training) < size && std::ranges::any_of(training, waits));
  if (cause && (!has_members || is_missed)) return Failure(cause->code, cause->text + '.');
  if (number == 0 && is_missed) {
    return Failure(EXIT_FAILURE,
                   first_to_end + " exited without calling init(), which other ranks did.");
  }
  if (!has_members || !is_missed) return std::nullopt;
  return Failure(EXIT_FAILURE, concat(first_to_end, ' ', first_ending,
                                      " while other ranks were still training."));
}

Workers choose_members(Workers enlisted, int max_np) {
  const auto source = std::ranges::max_element(enlisted, {}, [](const Worker* worker) {
    return std::pair(worker->commit, worker->is_member);
  });
  std::rotate(enlisted.begin(), source, source + 1);
  std::stable_partition(enlisted.begin() + 1, enlisted.end(),
                        [](const Worker* worker) { return worker->is_member; });
  // A leaver must not keep out the worker that is to take over its state.
  const int most = std::max(max_np, enlisted.front()->is_leaving() ? 2 : 1);
  enlisted.resize(std::min<std::size_t>(enlisted.size(), most));
  return enlisted;
}

// Each change costs a halt, and counts towards --reset-limit.
bool are_newcomers_ready(const Workers& workers, Duration now) {
  return std::ranges::any_of(workers, [&](const Worker* worker) {
    if (worker->is_member || !worker->is_enlisted()) return false;
    return now - worker->stage_since >= kTimeToGather ||
           std::ranges::none_of(workers, [&](const Worker* other) {
             return other->is_coming() &&
                    std::chrono::abs(other->started_at - worker->started_at) < kSameStart;
           });
  });
}

}  // namespace halay::launcher
