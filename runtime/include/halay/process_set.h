#pragma once

#include <memory>
#include <vector>

namespace halay {

struct Group;

/// Some of the job's ranks, which run collectives among themselves. Each set has names of its own.
/// add_process_set() makes one, and copies refer to the same set.
class ProcessSet {
 public:
  /// All ranks of the job. Its queries other than id() need init().
  ProcessSet() = default;
  explicit ProcessSet(std::shared_ptr<const Group> group) : group_(std::move(group)) {}

  /// 0 for the whole job, and -1 once the set has been removed or its runtime shut down.
  int id() const;

  /// In rising order. A member's position here is its rank in the set.
  std::vector<int> ranks() const;
  int size() const;

  /// Whether this rank is a member.
  bool included() const;

  /// This rank's position in the set. Throws InvalidUsage if it is no member.
  int rank() const;

 private:
  friend class Runtime;
  const Group& group() const;

  std::shared_ptr<const Group> group_;
};

inline const ProcessSet global_process_set;

}  // namespace halay
