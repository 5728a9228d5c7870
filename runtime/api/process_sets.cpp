// Adding and removing process sets. Each change is a few ordinary collectives of all ranks, with
// local steps in between, so the negotiation has no messages for it.

#include <halay/runtime.h>

#include "runtime/engine/engine.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr std::string_view kChange = "halay.process_sets";

// Runs an op. A change may outlive its call, and so cannot rely on the Runtime.
using RunOp = std::function<Work(const Request&)>;

// Returns once all ranks are making the same call. Every op that all its members submitted before
// has then been decided, and no message about an earlier op is on its way.
void agree_on(const RunOp& run, const std::string& call) {
  auto all = std::make_shared<std::string>();
  auto own = std::make_shared<std::string>(call);
  const Work work = run({.name = std::string(kChange),
                         .signature = {.collective = Collective::Allgather,
                                       .dtype = DataType::UInt8,
                                       .shape = {std::ssize(call)}},
                         .input = own->data(),
                         .allocate =
                             [all](std::size_t bytes) {
                               all->resize(bytes);
                               return all->data();
                             },
                         .owner = own});
  if (!work.absent().empty()) {
    throw Error(ErrorCode::InvalidUsage,
                concat(call, " needs all ranks, and so cannot run during the join() of ",
                       format_ranks({work.absent().begin(), work.absent().end()})));
  }
  std::vector<Opinion> opinions;
  std::size_t at = 0;
  for (const std::uint64_t length : work.tally()) {
    opinions.push_back({all->substr(at, length), {static_cast<int>(opinions.size())}});
    at += length;
  }
  const std::string difference = describe_disagreement("called", opinions);
  if (!difference.empty()) throw Error(ErrorCode::Mismatch, difference);
}

// Returns whether all ranks are `ready`.
bool wait_for_all(const RunOp& run, bool ready = true) {
  const Work work = run({.name = std::string(kChange),
                         .signature = {.collective = Collective::Barrier},
                         .votes = {ready ? 0U : 1U}});
  return work.tally().front() == 0;
}

void check_members(const std::vector<int>& sorted, int size) {
  const auto refuse = [](const auto&... reason) {
    throw Error(ErrorCode::InvalidArgument, concat("add_process_set: ", reason...));
  };
  if (sorted.empty()) refuse("a set needs at least one rank");
  for (const int rank : {sorted.front(), sorted.back()}) {
    if (rank < 0 || rank >= size) refuse("there is no rank ", rank, " in a job of ", size);
  }
  const auto twice = std::ranges::adjacent_find(sorted);
  if (twice != sorted.end()) refuse("rank ", *twice, " is listed twice");
}

std::shared_ptr<Group> add_set(Engine& engine, const RunOp& run, const std::string& call,
                               const std::vector<int>& ranks) {
  const std::scoped_lock changing(engine.changes());
  agree_on(run, call);
  if (const auto known = engine.sets().find(ranks)) {
    throw Error(ErrorCode::InvalidArgument,
                concat("add_process_set: there is a set of ", format_ranks(ranks), " already, ",
                       known->id == 0 ? "global_process_set" : concat("with the id ", known->id)));
  }
  engine.sets().start_building(ranks);
  // Asking again and again, so that a rank that stops meanwhile is noticed as in any op.
  while (!wait_for_all(run, engine.sets().is_built(std::chrono::milliseconds(100)))) {
  }
  std::shared_ptr<Group> group = engine.sets().add_built();
  wait_for_all(run);
  return group;
}

void remove_set(Engine& engine, const RunOp& run, const std::string& call, Group& group) {
  const std::scoped_lock changing(engine.changes());
  try {
    agree_on(run, call);
  } catch (const Error&) {
    group.removed = false;
    throw;
  }
  engine.sets().close(group.id);
  wait_for_all(run);  // NCCL's end needs all members, and each to be done with the set.
  engine.sets().free(group.id);
  engine.queue().forget_set(group.id);
}

}  // namespace

ProcessSet Runtime::add_process_set(std::vector<int> ranks) {
  engine_->require_own_process();
  if (engine_->membership().is_subgroup)
    throw Error(ErrorCode::InvalidUsage, "a subgroup has no process sets");
  std::ranges::sort(ranks);
  check_members(ranks, place().size);
  const std::string call = concat("add_process_set(", format_ranks(ranks), ')');
  return ProcessSet(engine_->sets().change(call, [engine = engine_, call, ranks] {
    return add_set(*engine, std::bind_front(run_on, engine), call, ranks);
  }));
}

bool Runtime::remove_process_set(const ProcessSet& set) {
  engine_->require_own_process();
  const int id = set.id();
  if (id <= 0) return false;
  const std::shared_ptr<Group> group = engine_->sets().get(id);
  if (group != set.group_) {
    throw Error(ErrorCode::InvalidArgument, "remove_process_set: the set is another runtime's");
  }
  if (group->removed.exchange(true)) return false;
  const std::string call = concat("remove_process_set(", id, ')');
  engine_->sets().change(call, [engine = engine_, call, group] {
    remove_set(*engine, std::bind_front(run_on, engine), call, *group);
    return nullptr;
  });
  return true;
}

ProcessSet Runtime::process_set(int id) const {
  return ProcessSet(engine_->sets().get(id));
}

const Group& ProcessSet::group() const {
  // The runtime behind init() is never destroyed, and keeps its global set.
  return group_ ? *group_ : *runtime().process_set(0).group_;
}

int ProcessSet::id() const {
  if (!group_) return 0;
  return group_->removed ? -1 : group_->id;
}

std::vector<int> ProcessSet::ranks() const {
  return group().ranks;
}

int ProcessSet::size() const {
  return group().size();
}

bool ProcessSet::included() const {
  return group().own >= 0;
}

int ProcessSet::rank() const {
  if (included()) return group().own;
  throw Error(ErrorCode::InvalidUsage,
              concat("this rank is not in the process set of ", format_ranks(group().ranks)));
}

}  // namespace halay
