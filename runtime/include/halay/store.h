#pragma once

// How ranks find each other in a job that no MPI launcher has started.

#include <chrono>
#include <memory>
#include <optional>
#include <string>

namespace halay {

/// Keys and values that all ranks of a job can read and write. Values are any bytes. A runtime
/// calls it only while it starts, on the thread that constructs it, but may drop it on any thread.
class KeyValueStore {
 public:
  virtual ~KeyValueStore();

  virtual void set(const std::string& key, const std::string& value) = 0;

  /// Never waits for the key.
  virtual std::optional<std::string> find(const std::string& key) = 0;
};

/// One rank's way into a job. The store may hold the keys of earlier starts, but two starts that
/// run at the same time need a store each.
struct Rendezvous {
  std::shared_ptr<KeyValueStore> store;
  int rank = 0;
  int size = 1;
  /// How long the start waits for the other ranks.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  /// If the ranks are those of a launcher, the runtime normally uses that job's connections, and
  /// its failure then fails the job. A separate one makes its own.
  bool is_separate = false;
};

/// The keys with this prefix in the store that halayrun keeps for its job, which outlives every
/// rank. Null unless halayrun has started this process. `find` shows what has arrived here, and so
/// nothing at its first call for a key. It throws Aborted once the job has failed.
std::shared_ptr<KeyValueStore> open_launcher_store(const std::string& prefix);

}  // namespace halay
