#pragma once

#include <deque>
#include <map>
#include <random>

#include "runtime/core/tree.h"
#include "runtime/core/wire.h"

namespace halay::test {

/// Keeps the order between two ranks, as MPI does, and delays messages at random otherwise.
class Network {
 public:
  void send(int from, std::vector<Message> messages) {
    for (Message& message : messages) {
      auto& link = links_[{from, message.to}];
      if (link.empty()) busy_.emplace_back(from, message.to);
      link.push_back(std::move(message.bytes));
    }
  }

  bool empty() const { return busy_.empty(); }

  /// Takes the oldest message of a random link, and calls `receive(from, to, bytes)`.
  template <typename Receive>
  void deliver_one(std::mt19937& random, Receive receive) {
    std::swap(busy_[random() % busy_.size()], busy_.back());
    const auto [from, to] = busy_.back();
    auto& link = links_[{from, to}];
    const std::string bytes = std::move(link.front());
    link.pop_front();
    if (link.empty()) busy_.pop_back();
    receive(from, to, bytes);
  }

 private:
  std::map<std::pair<int, int>, std::deque<std::string>> links_;
  std::vector<std::pair<int, int>> busy_;
};

/// Ranks in blocks of `per_host`, on hosts "node0", "node1" and so on.
inline Tree make_tree(int size, int per_host, int fanout = Tree::kMaxFanout) {
  std::vector<int> host_of(size);
  std::vector<std::string> names;
  for (int rank = 0; rank < size; ++rank) {
    host_of[rank] = rank / per_host;
    if (rank % per_host == 0) names.push_back("node" + std::to_string(rank / per_host));
  }
  return {host_of, names, fanout};
}

}  // namespace halay::test
