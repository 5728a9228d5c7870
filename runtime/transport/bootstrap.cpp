#include "runtime/transport/bootstrap.h"

#include <halay/error.h>

#include <algorithm>

#include "support/text.h"

namespace halay {

// A short limit is meant for steps, while ranks that have just started may still be loading.
Duration Bootstrap::limit_of(const Settings& settings) {
  if (settings.stall_check_disable || settings.stall_shutdown_time.count() == 0) return Duration(0);
  return std::chrono::ceil<Duration>(
      std::max(settings.stall_shutdown_time, Settings().stall_shutdown_time));
}

Clock::time_point Bootstrap::next_deadline() const {
  return limit_ == Duration(0) ? Clock::time_point::max() : Clock::now() + limit_;
}

std::vector<std::string> allgather(Bootstrap& ranks, const std::string& bytes) {
  return ranks.allgather(bytes, ranks.next_deadline());
}

void barrier(Bootstrap& ranks) {
  allgather(ranks, "");
}

bool any_rank(Bootstrap& ranks, bool own) {
  return !std::ranges::all_of(allgather(ranks, own ? "1" : ""), &std::string::empty);
}

std::vector<int> ranks_with(const std::vector<std::string>& values, const std::string& value) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(values); ++rank) {
    if (values[rank] == value) ranks.push_back(rank);
  }
  return ranks;
}

std::string first_problem(Bootstrap& ranks, const std::string& problem) {
  const std::vector<std::string> problems = allgather(ranks, problem);
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first == problems.end()) return {};
  return concat(format_ranks(ranks_with(problems, *first)), ": ", *first);
}

void throw_setup_timeout() {
  throw Error(ErrorCode::Timeout, "a rank has stopped answering while the ranks set up");
}

}  // namespace halay
