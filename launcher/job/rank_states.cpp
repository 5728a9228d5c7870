#include "launcher/job/rank_states.h"

#include <map>

#include "support/text.h"

namespace halay::launcher {

std::string name_rank(const RankStates& ranks, int rank) {
  return concat("rank ", rank, " (", ranks[rank].host, ')');
}

std::string name_ranks(const RankStates& ranks,
                       const std::function<bool(const RankState&)>& is_meant) {
  constexpr std::size_t kNamed = 8;
  std::map<std::string, std::vector<int>> by_host;
  StringList hosts;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (!is_meant(ranks[rank])) continue;
    std::vector<int>& same = by_host[ranks[rank].host];
    if (same.empty()) hosts.push_back(ranks[rank].host);
    same.push_back(rank);
  }
  for (std::string& host : hosts) host = concat(format_ranks(by_host[host]), " (", host, ')');
  if (hosts.size() > kNamed) {
    hosts.resize(kNamed);
    hosts.back() = concat("those of ", by_host.size() - kNamed + 1, " more hosts");
  }
  return join(hosts, ", ");
}

}  // namespace halay::launcher
