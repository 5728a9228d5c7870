#include "runtime/transport/bootstrap.h"

#include <halay/error.h>
#include <halay/settings.h>

#include <algorithm>

#include "support/text.h"

namespace halay {

std::vector<std::string> allgather(Bootstrap& ranks, const std::string& bytes) {
  const auto limit = std::chrono::ceil<Duration>(Settings().stall_shutdown_time);
  return ranks.allgather(bytes, Clock::now() + limit);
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
