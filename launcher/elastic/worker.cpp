#include "launcher/elastic/worker.h"

#include <algorithm>
#include <map>

#include "launcher/job/rank_states.h"
#include "support/text.h"

namespace halay::launcher {

std::string Worker::name() const {
  if (is_member || (is_founder && assignment.round == 0))
    return concat("rank ", assignment.rank, " (", slot.host, ')');
  return concat("a new worker (", slot.host, ", slot ", slot.index, ')');
}

std::string name_workers(const Workers& workers) {
  RankStates ranks;
  for (const Worker* worker : workers) {
    const auto rank = static_cast<std::size_t>(worker->assignment.rank);
    ranks.resize(std::max(ranks.size(), rank + 1));
    ranks[rank].host = worker->slot.host;
  }
  return name_ranks(ranks, [](const RankState& rank) { return !rank.host.empty(); });
}

std::vector<elastic::Assignment> places_of(const Workers& workers) {
  std::map<std::string, int> on_machine;
  std::map<int, int> with_index;
  std::vector<elastic::Assignment> places(workers.size());
  for (int rank = 0; rank < std::ssize(workers); ++rank) {
    const Slot& slot = workers[rank]->slot;
    places[rank].rank = rank;
    places[rank].size = static_cast<int>(workers.size());
    places[rank].slot = slot.index;
    places[rank].cross_rank = with_index[slot.index]++;
    ++on_machine[slot.machine];
  }
  for (elastic::Assignment& place : places) {
    place.local_size = on_machine[workers[place.rank]->slot.machine];
    place.cross_size = with_index[place.slot];
  }
  return places;
}

}  // namespace halay::launcher
