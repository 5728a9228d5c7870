#include "runtime/core/tree.h"

#include <map>
#include <set>

#include "support/text.h"

namespace halay {

Tree::Tree(std::vector<int> host_of, std::vector<std::string> host_names, int fanout)
    : host_of_(std::move(host_of)),
      host_names_(std::move(host_names)),
      hosts_(host_names_.size()),
      parent_(host_of_.size(), -1),
      children_(host_of_.size()) {
  for (int rank = 0; rank < size(); ++rank) hosts_[host_of_[rank]].push_back(rank);
  std::vector<int> leaders;
  leaders.reserve(hosts_.size());
  for (const std::vector<int>& ranks : hosts_) leaders.push_back(ranks.front());
  link(leaders, fanout);  // First, so that decisions set out on the slow links first.
  for (const std::vector<int>& ranks : hosts_) link(ranks, fanout);
}

void Tree::link(const std::vector<int>& ranks, int fanout) {
  for (std::size_t i = 1; i < ranks.size(); ++i) {
    const int parent = ranks[(i - 1) / fanout];
    parent_[ranks[i]] = parent;
    children_[parent].push_back(ranks[i]);
  }
}

std::vector<int> Tree::subtree(int rank) const {
  std::vector<int> ranks{rank};
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const std::vector<int>& below = children(ranks[i]);
    ranks.insert(ranks.end(), below.begin(), below.end());
  }
  return ranks;
}

Tree Tree::among(const std::vector<int>& ranks) const {
  std::map<int, int> numbers;
  std::vector<int> hosts;
  std::vector<std::string> names;
  for (const int rank : ranks) {
    const auto [number, is_new] = numbers.emplace(host_of(rank), names.size());
    if (is_new) names.push_back(host_names_[host_of(rank)]);
    hosts.push_back(number->second);
  }
  Tree part(std::move(hosts), std::move(names));
  part.in_job_ = in_job(ranks);
  return part;
}

std::vector<int> Tree::in_job(std::vector<int> ranks) const {
  for (int& rank : ranks) rank = in_job(rank);
  return ranks;
}

std::string Tree::describe(const std::vector<int>& ranks) const {
  constexpr int kMostHosts = 4;
  std::set<int> hosts;
  for (const int rank : ranks) hosts.insert(host_of(rank));
  std::string names;
  int listed = 0;
  for (const int host : hosts) {
    if (listed++ == kMostHosts) {
      names += ", ...";
      break;
    }
    names += (names.empty() ? "" : ", ") + host_names_[host];
  }
  return concat(format_ranks(in_job(ranks)), " (", names, ')');
}

}  // namespace halay
