#pragma once

#include <deque>
#include <unordered_map>

#include "runtime/collectives/operation.h"

namespace halay {

/// Owns a rank's ops, by name. A name that comes again gets its old object back, with the room of
/// its vectors and its place in the negotiation's cache, so a usual loop allocates nothing here.
/// Not thread-safe, but ops' holds may end on any thread.
class OperationTable {
 public:
  /// An op of that name without holds, whose other fields are stale. Null if the name is in use.
  /// One that is not `reusable` is freed soon after its end. A small allocation that lasts can keep
  /// malloc from using the room of a tensor that lay beside it.
  Operation* claim(const std::string& key, bool reusable = true);

  /// Frees the ops that have no holds.
  void clear_idle() { sweep(/*keep_recent=*/false); }

  std::size_t size() const { return records_.size() + displaced_.size(); }

 private:
  static constexpr std::size_t kLeastLimit = 1024;

  struct Record {
    std::unique_ptr<Operation> operation;
    Record* successor = nullptr;  // Claimed next the last time, which mostly saves the look-up.
    bool repeated = false;        // Claimed again since it was made, or since the last sweep.
    bool is_passing = false;      // Its one claim was not reusable, so it is nobody's successor.
  };

  Record& find(const std::string& key);
  Operation* claim_passing(const std::string& key);
  void sweep(bool keep_recent);

  std::unordered_map<std::string, Record> records_;
  // Those whose name came again while a Work or a device still held them.
  std::vector<std::unique_ptr<Operation>> displaced_;
  std::deque<Record*> passing_;  // Oldest first, since the last sweep.
  Record* last_ = nullptr;
  std::size_t limit_ = kLeastLimit;  // The size at which the next sweep is due.
};

}  // namespace halay
