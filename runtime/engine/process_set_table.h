#pragma once

#include <future>
#include <map>

#include "runtime/engine/driver.h"
#include "support/thread.h"

namespace halay {

/// The job's process sets, and this rank's steps in adding or removing one.
class ProcessSetTable {
 public:
  ProcessSetTable(std::shared_ptr<Group> world, Driver& driver)
      : world_(std::move(world)), driver_(driver), sets_{{0, world_}} {}
  ProcessSetTable(const ProcessSetTable&) = delete;
  ProcessSetTable& operator=(const ProcessSetTable&) = delete;
  ~ProcessSetTable() { cancel_build(); }

  // Any thread may call these.

  const Group& world() const { return *world_; }

  /// Throws InvalidArgument if there is no such set.
  std::shared_ptr<Group> get(int id) const;

  /// Null unless exactly these ranks are a set.
  std::shared_ptr<Group> find(const std::vector<int>& ranks) const;

  void mark_all_removed();

  /// Runs `steps` after all earlier changes, and returns their result. The other ranks rely on a
  /// change once it has begun, so it goes on if the caller's wait is interrupted. If the next
  /// change is the same `call`, that only waits for it again.
  std::shared_ptr<Group> change(const std::string& call,
                                std::function<std::shared_ptr<Group>()> steps);

  // The steps of a change, in their order. All ranks take each between two collectives, and hold
  // Engine::changes() throughout.

  void start_building(std::vector<int> ranks);
  bool is_built(Duration patience);
  std::shared_ptr<Group> add_built();

  /// Fails the set's ops that are not decided, and waits for the others.
  void close(int id);
  void free(int id);

  /// Gives up a set that is half added. False if there is none.
  bool cancel_build();

 private:
  void settle(int id, bool free);

  const std::shared_ptr<Group> world_;
  Driver& driver_;

  mutable std::mutex mutex_;  // Guards the next two.
  std::map<int, std::shared_ptr<Group>> sets_;
  struct {
    std::string call;
    std::shared_ptr<Task<std::shared_ptr<Group>>> task;
  } interrupted_;

  // These are the same on all ranks.
  int last_id_ = 0;
  int last_tag_range_ = 0;
  std::vector<int> free_tag_ranges_;

  // The set that is being added.
  std::shared_ptr<Group> new_group_;
  std::atomic<bool> is_cancelled_ = false;
  std::future<std::unique_ptr<BackendSet>> building_;
  std::unique_ptr<BackendSet> new_backends_;
};

}  // namespace halay
