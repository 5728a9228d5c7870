// The Engine's table of process sets, and this rank's steps in a change of it.

#include "runtime/engine/call_in_progress.h"
#include "runtime/engine/engine.h"
#include "support/text.h"
#include "support/thread.h"

namespace halay {

void Engine::throw_no_such_set(int id) {
  throw Error(ErrorCode::InvalidArgument,
              id < 0 ? "the process set has been removed" : concat("there is no process set ", id));
}

std::shared_ptr<Group> Engine::team(int id) const {
  if (id == 0) return everyone_;
  const std::scoped_lock lock(queue_mutex_);
  const auto set = sets_.find(id);
  if (set == sets_.end()) throw_no_such_set(id);
  return set->second.team;
}

std::shared_ptr<Group> Engine::find_set(const std::vector<int>& ranks) const {
  const std::scoped_lock lock(queue_mutex_);
  const auto set = std::ranges::find_if(
      sets_, [&](const auto& each) { return each.second.team->ranks == ranks; });
  return set == sets_.end() ? nullptr : set->second.team;
}

// MPI makes a set's communicators in calls that block, for ever if a rank is stopped. So they get a
// thread that can be left behind.
void Engine::start_building_set(std::vector<int> ranks) {
  new_team_ = std::make_shared<Group>(++last_set_, std::move(ranks), membership_.place.rank);
  std::packaged_task<std::unique_ptr<BackendSet>()> task(
      [pipeline = pipeline_.get(), team = new_team_] {
        enter_background_thread("halay-set");
        return pipeline->make_fabric(team);
      });
  building_ = task.get_future();
  std::thread(std::move(task)).detach();
}

bool Engine::is_set_built(Duration patience) {
  if (!building_.valid()) return true;
  if (building_.wait_for(patience) != std::future_status::ready) return false;
  try {
    new_fabric_ = building_.get();
    return true;
  } catch (const std::exception&) {
    // The other members may be inside MPI's calls for good.
    const std::scoped_lock driving(drive_mutex_);
    pipeline_->fail_at_next_step(std::current_exception());
    return false;
  }
}

std::shared_ptr<Group> Engine::add_built_set() {
  const CallInProgress call;
  std::shared_ptr<Group> team = std::move(new_team_);
  const std::scoped_lock driving(drive_mutex_);
  pipeline_->add_set(*team, std::move(new_fabric_));
  relays_ = pipeline_->relays();
  const std::scoped_lock lock(queue_mutex_);
  sets_[team->id] = {team};
  return team;
}

void Engine::bar_set(Group& team, bool barred) {
  const std::scoped_lock lock(queue_mutex_);
  team.removed = barred;
}

void Engine::close_set(int id) {
  {
    const std::scoped_lock driving(drive_mutex_);
    pipeline_->close_set(id);
    relays_ = pipeline_->relays();
  }
  settle_set(id, /*free=*/false);
}

void Engine::free_set(int id) {
  settle_set(id, /*free=*/true);
  const std::scoped_lock lock(queue_mutex_);
  sets_.erase(id);
}

}  // namespace halay
