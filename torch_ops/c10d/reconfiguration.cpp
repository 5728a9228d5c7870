// Groups whose members change.

#include "torch_ops/c10d/reconfiguration.h"

#include <c10/util/ScopeExit.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <random>
#include <utility>
#include <variant>

#include "support/text.h"
#include "torch_ops/c10d/communicator.h"
#include "torch_ops/c10d/store.h"

namespace halay {
namespace dist {
namespace {

constexpr std::string_view kHandlePrefix = "halay:";

std::string make_handle() {
  std::random_device device;
  return concat(kHandlePrefix, getpid(), ':', std::hex, device(), '-', device(), '-', device());
}

// Some of the keys of a store that its owner keeps. The runtime does not use it after its start.
struct KeysOfOneStart final : KeyValueStore {
  KeyValueStore* store = nullptr;
  std::string prefix;
  bool has_failed = false;

  void set(const std::string& key, const std::string& value) override try {
    store->set(prefix + key, value);
  } catch (...) {
    has_failed = true;
    throw;
  }

  std::optional<std::string> find(const std::string& key) override try {
    return store->find(prefix + key);
  } catch (...) {
    has_failed = true;
    throw;
  }
};

}  // namespace

Reconfiguration::Reconfiguration(const c10::intrusive_ptr<c10d::Store>& store, Timeout timeout,
                                 std::optional<Settings> settings)
    : store_(detail::adapt_store(store)),
      timeout_(timeout),
      settings_(std::move(settings)),
      handle_(make_handle()) {}

int Reconfiguration::claim(std::int64_t uuid, const std::vector<std::string>& handles) {
  const auto refuse = [](const auto&... reason) {
    throw Error(ErrorCode::InvalidArgument, concat("reconfigure: ", reason...));
  };
  std::set<std::string_view> seen;
  for (const std::string& handle : handles) {
    if (!handle.starts_with(kHandlePrefix)) refuse(quote(handle), " is no handle of Halay's");
    if (!seen.insert(handle).second) refuse("the handle ", quote(handle), " is given twice");
  }
  if (!seen.contains(handle_)) refuse("the handles lack this group's own, ", quote(handle_));
  if (!used_.insert(uuid).second)
    refuse("the uuid ", uuid, " has been used; each call needs a new one");
  return static_cast<int>(std::ranges::find(handles, handle_) - handles.begin());
}

std::shared_ptr<Runtime> Reconfiguration::start(std::int64_t uuid,
                                                const std::vector<std::string>& handles, int rank,
                                                Timeout timeout) const {
  std::string members;
  for (const std::string& handle : handles) members += handle + ' ';
  const auto keys = std::make_shared<KeysOfOneStart>();
  keys->store = store_.get();
  // Callers that disagree on the members must not meet, or two of them could take one rank.
  keys->prefix = concat("reconfigure/", uuid, '/', hash_of(members), '/');

  // One file for each set of members, so that none replaces the trace of a failure.
  Settings settings = settings_ ? *settings_ : Settings::from_environment();
  if (std::filesystem::path path = settings.timeline; !path.empty())
    settings.timeline = path.replace_extension(concat(uuid, path.extension().string()));
  // The next change aborts this runtime, which the launcher's connections would not survive.
  const Rendezvous place{keys, rank, static_cast<int>(handles.size()), timeout,
                         /*is_separate=*/true};
  try {
    return std::make_shared<Runtime>(place, settings);
  } catch (const Error& error) {
    if (!keys->has_failed) throw;
    throw Error(error.code(), concat("reconfigure: ", error.reason(), kNewLine,
                                     "To go on without a rank, the job and the group's store must "
                                     "outlive it. Use halayrun --min-np, "
                                     "or serve the store from a process that does not train."));
  }
}

}  // namespace dist

ProcessGroupHalay::Pointer ProcessGroupHalay::create_reconfigurable(
    const c10::intrusive_ptr<c10d::Store>& store, int rank, int size, Timeout timeout,
    const std::optional<Settings>& settings) {
  return c10::make_intrusive<ProcessGroupHalay>(
      std::make_shared<dist::Reconfiguration>(store, timeout, settings), rank, size);
}

ProcessGroupHalay::ProcessGroupHalay(std::shared_ptr<dist::Reconfiguration> reconfiguration,
                                     int rank, int size)
    : c10d::Backend(rank, size), reconfiguration_(std::move(reconfiguration)) {
  init();
}

std::shared_ptr<dist::Communicator> ProcessGroupHalay::find_group() const {
  const std::scoped_lock lock(mutex_);
  return group_;
}

std::shared_ptr<dist::Communicator> ProcessGroupHalay::current() const {
  if (std::shared_ptr<dist::Communicator> group = find_group()) return group;
  throw Error(ErrorCode::InvalidUsage,
              "this group was made with enable_reconfigure=True, and has no members until a "
              "reconfigure() has succeeded");
}

ProcessGroupHalay::Timeout ProcessGroupHalay::timeout() const {
  return reconfiguration_ ? reconfiguration_->timeout() : current()->timeout();
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

namespace {

dist::Reconfiguration& require_enabled(const std::shared_ptr<dist::Reconfiguration>& enabled) {
  if (enabled) return *enabled;
  throw Error(ErrorCode::InvalidUsage,
              "only a group that was made with enable_reconfigure=True can be reconfigured");
}

std::vector<std::string> in_order_of_ranks(const c10d::ReconfigureOptions& options) {
  if (const auto* list = std::get_if<std::vector<std::string>>(&options.handles)) return *list;
  const auto& set = std::get<0>(options.handles);
  std::vector<std::string> sorted(set.begin(), set.end());
  std::ranges::sort(sorted);
  return sorted;
}

}  // namespace

c10d::ReconfigureHandle ProcessGroupHalay::get_reconfigure_handle() const {
  return require_enabled(reconfiguration_).handle();
}

ProcessGroupHalay::Result ProcessGroupHalay::reconfigure(const c10d::ReconfigureOptions& options) {
  dist::Reconfiguration& reconfiguration = require_enabled(reconfiguration_);
  const std::scoped_lock one_at_a_time(reconfiguration.mutex());
  const std::vector<std::string> handles = in_order_of_ranks(options);
  const int rank = reconfiguration.claim(options.uuid, handles);

  // Leaving frees the ranks that wait for this one. The abort comes only when the new members have
  // met, since one of them may still be finishing an op in which this rank has done its part.
  const std::shared_ptr<dist::Communicator> old = find_group();
  const bool has_left = old && old->leave();
  const auto end_old = c10::make_scope_exit([&] {
    if (has_left) old->abort_after_leaving();
  });
  auto group = std::make_shared<dist::Communicator>(
      reconfiguration.start(options.uuid, handles, rank, options.timeout.value_or(timeout())),
      timeout());
  {
    const std::scoped_lock lock(mutex_);
    rank_ = group->rank();
    size_ = group->size();
    group_ = std::move(group);
  }
  auto work = c10::make_intrusive<dist::CallWork>(
      rank, dist::CallKind{c10d::OpType::UNKNOWN, "halay:reconfigure"}, at::TensorList());
  work->start({});
  return work;
}

#endif

}  // namespace halay
