#pragma once

#include <map>
#include <set>
#include <string>

#include "launcher/channel/hub.h"
#include "support/value_pieces.h"

namespace halay::launcher {

/// The store through which the ranks of a job without MPI meet. A rank asks for a key once, and is
/// sent its value then and after each change. So a rank that waits causes no traffic.
class StoreServer {
 public:
  explicit StoreServer(Hub& hub) : hub_(hub) {}

  /// Ignores what is not meant for the store.
  void take(const Hub::Arrival& arrival);

  void set(const std::string& key, const std::string& value);

  /// Drops what is kept for a rank that has gone, and a `key` that only it has used.
  void forget(int rank, const std::string& key);

 private:
  struct Entry {
    StringList pieces;  // None until the key is set.
    std::set<int> watchers;
  };

  void send(int rank, const Entry& entry);

  Hub& hub_;
  std::map<std::string, Entry> entries_;
  std::map<int, PieceCollector> collectors_;  // By rank.
  std::string exited_;
};

}  // namespace halay::launcher
