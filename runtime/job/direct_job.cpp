#include "runtime/job/direct_job.h"

#include <halay/error.h>
#include <halay/store.h>

#include <algorithm>
#include <atomic>
#include <sstream>
#include <utility>

#include "runtime/core/launch_environment.h"
#include "runtime/core/local_ranks.h"
#include "runtime/core/supervisor_link.h"
#include "runtime/transport/rank_list.h"
#include "runtime/transport/start_wait.h"
#include "runtime/transport/store/store_job.h"
#include "runtime/transport/store/supervised_transport.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/text.h"

namespace halay::direct {
namespace {

std::atomic<bool> has_connected = false, has_closed_early = false;

// halayrun watches only a start among all ranks, since it knows of no lists.
void require_running(const std::vector<int>& ranks) {
  if (ranks.empty()) return;
  std::istringstream exited(find_in_launcher(kExitedRanksKey).value_or(""));
  for (int rank = 0; exited >> rank;) {
    if (std::ranges::find(ranks, rank) == ranks.end()) continue;
    throw Error(ErrorCode::RankLeft, concat("init_among: rank ", rank, " is on the list ",
                                            format_rank_list(ranks), ", but has exited"));
  }
}

// The keys of halayrun's store that start with a prefix. It fails once one of `needed` has exited.
class LauncherStore final : public KeyValueStore {
 public:
  explicit LauncherStore(std::string prefix, std::vector<int> needed = {})
      : prefix_(std::move(prefix)), needed_(std::move(needed)) {}

  void set(const std::string& key, const std::string& value) override {
    set_in_launcher(prefix_ + key, value);
  }

  std::optional<std::string> find(const std::string& key) override {
    if (const auto failure = failure_of_job()) throw Error(ErrorCode::Aborted, *failure);
    require_running(needed_);
    return find_in_launcher(prefix_ + key);
  }

 private:
  std::string prefix_;
  std::vector<int> needed_;
};

void check_members(const Members& members, int own, int size) {
  if (members.communicator) {
    throw Error(ErrorCode::InvalidUsage,
                "init_among: halayrun has started this job without MPI, so a communicator of MPI "
                "does not hold its ranks. Give a list of ranks, or use halayrun --mpi.");
  }
  check_rank_list(members.ranks, own, size);
}

// The store's own exchange would name the missing ranks by their places in the list.
void await_same_list(const std::vector<int>& ranks, int own, StartWait wait) {
  LauncherStore lists("list/", ranks);
  const std::string list = format_rank_list(ranks);
  lists.set(std::to_string(own), list);
  // Another list is no error, since it may be left from an earlier start.
  std::string awaited;
  const auto have_all_come = [&] {
    awaited.clear();
    for (const int rank : ranks) {
      const std::optional<std::string> other = lists.find(std::to_string(rank));
      if (other == list || rank == own || !awaited.empty()) continue;
      awaited = concat("rank ", rank, " to call init_among with the list ", list,
                       other ? ", and not with " + *other : "");
    }
    return awaited.empty();
  };
  wait.until(have_all_come, [&] { return awaited; });
}

JobConnection meet_all(int own, int size, Settings settings) {
  settings.stall_check_disable = true;  // halayrun watches this wait, and knows who is late.
  const Rendezvous all{std::make_shared<LauncherStore>("all/"), own, size, start_limit(settings)};
  return store::connect(all, settings);
}

JobConnection meet_some(const std::vector<int>& ranks, int own, const Settings& settings) {
  await_same_list(ranks, own, StartWait(own, start_limit(settings), settings));
  const Rendezvous some{
      std::make_shared<LauncherStore>(concat(hash_of(format_rank_list(ranks)), '/'), ranks),
      static_cast<int>(std::ranges::find(ranks, own) - ranks.begin()),
      static_cast<int>(ranks.size()), start_limit(settings)};
  try {
    return store::connect(some, settings);
  } catch (const Error& error) {
    // It would be put down to the store.
    if (error.code() == ErrorCode::Aborted) require_running(ranks);
    throw;
  }
}

JobConnection meet(const Members& members, const Settings& settings) {
  const int own = launched_rank().value_or(-1);
  const int size = detect_job().value_or(Job{}).size.value_or(0);
  if (own < 0 || own >= size) {
    throw Error(ErrorCode::InvalidSetting,
                concat("halayrun has started this process, but its variables ", kRankVariable,
                       " and ", kSizeVariable, " no longer name a rank"));
  }
  check_members(members, own, size);
  if (size == 1) return std::move(threads::connect(1).front());
  if (!is_supervised()) {
    throw Error(ErrorCode::Aborted,
                concat("this process has the variables of rank ", own, " of ", size,
                       ", but cannot reach that rank's supervisor.", kNewLine,
                       "It must descend from the rank's program, share its network namespace, and "
                       "be the only one of the rank that uses Halay. To run alone, unset ",
                       kDirectJobVariable, '.'));
  }
  if (members.ranks.empty()) return meet_all(own, size, settings);
  return meet_some(members.ranks, own, settings);
}

}  // namespace

JobConnection connect(const Members& members, const Settings& settings) try {
  JobConnection job = meet(members, settings);
  job.transport = make_supervised_transport(job.transport, [] { has_closed_early = true; });
  job.bootstrap =
      store::make_bootstrap(job.transport, job.bootstrap->rank(), job.bootstrap->size(), settings);
  has_connected = true;
  has_closed_early = false;
  return job;
} catch (const Error&) {
  if (const auto failure = failure_of_job())
    throw Error(ErrorCode::Aborted, "init() cannot finish: " + *failure);
  throw;
}

std::shared_ptr<KeyValueStore> open_store(std::string prefix) {
  return std::make_shared<LauncherStore>(std::move(prefix));
}

void note_joined() {
  has_connected = true;
}

bool has_joined() {
  return has_connected;
}

void leave() {
  if (has_connected && !has_closed_early) tell_launcher("finalized");
}

}  // namespace halay::direct

namespace halay {

std::shared_ptr<KeyValueStore> open_launcher_store(const std::string& prefix) {
  // A process that a rank has started would take the rank's place at its supervisor.
  if (is_started_by_a_rank() || !is_supervised()) return nullptr;
  return direct::open_store("program/" + prefix);
}

}  // namespace halay
