// The communicator for init_among's list of ranks.

#include <halay/error.h>

#include <algorithm>

#include "runtime/transport/mpi/module/connection.h"
#include "runtime/transport/rank_list.h"
#include "support/text.h"

namespace halay::mpi {
namespace {

// Only these ranks call it. MPI may hang if their lists differ.
std::shared_ptr<Communicator> create_among(MPI_Comm parent, const std::vector<int>& ranks) {
  MPI_Group all = MPI_GROUP_NULL, chosen = MPI_GROUP_NULL;
  MPI_Comm part = MPI_COMM_NULL;
  check(MPI_Comm_group(parent, &all), "MPI_Comm_group");
  check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen),
        "MPI_Group_incl");
  check(MPI_Comm_create_group(parent, chosen, 0, &part), "MPI_Comm_create_group");
  check(MPI_Group_free(&chosen), "MPI_Group_free");
  check(MPI_Group_free(&all), "MPI_Group_free");
  return std::make_shared<Communicator>(part);
}

// The other's bytes. The caller of connect() limits the wait.
std::string swap_bytes(Bootstrap& pair, const std::string& own) {
  return pair.allgather(own, Clock::time_point::max())[1 - pair.rank()];
}

// The lowest rank of a list meets each other one on a communicator of two, on which both agree
// whatever else they have listed. Messages on `parent` would be simpler, but the application's own
// receives could take them. Returns how the lists differ, or nothing.
std::string compare_lists(MPI_Comm parent, std::vector<int> ranks, int own,
                          const Awaited& awaited) {
  const std::string list = format_rank_list(ranks);
  std::ranges::sort(ranks);
  const int first = ranks.front();
  if (own != first) {
    awaited(concat("rank ", first, " to meet all of init_among's list ", list));
    const auto pair = make_bootstrap(create_among(parent, {first, own}));
    swap_bytes(*pair, list);
    return swap_bytes(*pair, "");
  }

  std::vector<std::unique_ptr<Bootstrap>> pairs;
  std::vector<Opinion> opinions{{list, {own}}};
  for (const int other : std::span(ranks).subspan(1)) {
    awaited(concat("rank ", other, " to call init_among with the list ", list));
    pairs.push_back(make_bootstrap(create_among(parent, {first, other})));
    opinions.push_back({swap_bytes(*pairs.back(), ""), {other}});
  }
  std::string difference = describe_disagreement("listed", opinions);
  for (const auto& pair : pairs) swap_bytes(*pair, difference);
  return difference;
}

}  // namespace

std::shared_ptr<Communicator> among(MPI_Comm parent, const std::vector<int>& ranks, int own,
                                    const Awaited& awaited) {
  const std::string difference = compare_lists(parent, ranks, own, awaited);
  if (!difference.empty()) throw Error(ErrorCode::Mismatch, "init_among: " + difference);
  awaited("");
  return create_among(parent, ranks);
}

}  // namespace halay::mpi
