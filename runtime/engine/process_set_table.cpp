#include "runtime/engine/process_set_table.h"

#include <utility>

#include "support/thread.h"

namespace halay {

std::shared_ptr<Group> ProcessSetTable::get(int id) const {
  if (id == 0) return world_;
  const std::scoped_lock lock(mutex_);
  const auto set = sets_.find(id);
  if (set == sets_.end()) throw_no_such_set(id);
  return set->second;
}

std::shared_ptr<Group> ProcessSetTable::find(const std::vector<int>& ranks) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, group] : sets_) {
    if (group->ranks == ranks) return group;
  }
  return nullptr;
}

void ProcessSetTable::mark_all_removed() {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, group] : sets_) group->removed = true;
}

std::shared_ptr<Group> ProcessSetTable::change(const std::string& call,
                                               std::function<std::shared_ptr<Group>()> steps) {
  std::unique_lock lock(mutex_);
  const auto earlier = std::exchange(interrupted_, {});
  lock.unlock();
  const InterruptionCheck check = interruption_check();
  if (check == nullptr && earlier.call.empty()) return steps();

  auto task = earlier.task;
  if (earlier.call != call) {
    task = std::make_shared<Task<std::shared_ptr<Group>>>(
        "halay-change", [before = earlier.task, steps = std::move(steps)] {
          if (before) before->wait();
          return steps();
        });
  }
  try {
    while (!task->is_done(std::chrono::milliseconds(50))) {
      if (check != nullptr) check();
    }
  } catch (...) {
    lock.lock();
    interrupted_ = {call, task};
    throw;
  }
  return task->take();
}

// The members wait for each other while they set up shared memory. They do so on another thread, so
// that the caller can go on running ops, in which a stopped rank is noticed.
void ProcessSetTable::start_building(std::vector<int> ranks) {
  cancel_build();
  if (free_tag_ranges_.empty()) free_tag_ranges_.push_back(++last_tag_range_);
  new_group_ =
      std::make_shared<Group>(++last_id_, std::move(ranks), world_->own, free_tag_ranges_.back());
  free_tag_ranges_.pop_back();
  if (new_group_->own < 0) return;
  driver_.between_steps([this](const Pipeline& pipeline) {
    building_ =
        std::async(std::launch::async, [this, group = new_group_, context = pipeline.context()] {
          enter_background_thread("halay-set");
          return std::make_unique<BackendSet>(group, context, [this] {
            if (is_cancelled_) throw Error(ErrorCode::Aborted, "the new process set was given up");
          });
        });
  });
}

bool ProcessSetTable::is_built(Duration patience) {
  if (new_group_->own < 0 || new_backends_) return true;
  if (!building_.valid() || building_.wait_for(patience) != std::future_status::ready) return false;
  try {
    new_backends_ = building_.get();
    return true;
  } catch (const std::exception&) {
    // The other members would wait for this one for good.
    driver_.between_steps(
        [](Pipeline& pipeline) { pipeline.fail_at_next_step(std::current_exception()); });
    return false;
  }
}

std::shared_ptr<Group> ProcessSetTable::add_built() {
  std::shared_ptr<Group> group = std::move(new_group_);
  driver_.between_steps(
      [&](Pipeline& pipeline) { pipeline.add_set(*group, std::move(new_backends_)); });
  const std::scoped_lock lock(mutex_);
  sets_[group->id] = group;
  return group;
}

bool ProcessSetTable::cancel_build() {
  is_cancelled_ = true;
  building_ = {};  // Waits for its thread.
  is_cancelled_ = false;
  new_backends_.reset();
  return std::exchange(new_group_, nullptr) != nullptr;
}

void ProcessSetTable::settle(int id, bool free) {
  driver_.drive_until([&](const Driver::Step&) {
    bool is_settled = true;
    driver_.between_steps([&](Pipeline& pipeline) { is_settled = pipeline.settle_set(id, free); });
    return is_settled;
  });
}

void ProcessSetTable::close(int id) {
  driver_.between_steps([id](Pipeline& pipeline) { pipeline.close_set(id); });
  settle(id, /*free=*/false);
}

void ProcessSetTable::free(int id) {
  settle(id, /*free=*/true);
  const std::scoped_lock lock(mutex_);
  free_tag_ranges_.push_back(sets_.extract(id).mapped()->tag_range);
}

}  // namespace halay
