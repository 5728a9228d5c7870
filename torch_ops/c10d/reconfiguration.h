#pragma once

#include <halay/torch/process_group.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace halay::dist {

/// What a reconfigurable group keeps from one set of members to the next.
class Reconfiguration {
 public:
  using Timeout = ProcessGroupHalay::Timeout;

  Reconfiguration(const c10::intrusive_ptr<c10d::Store>& store, Timeout timeout,
                  std::optional<Settings> settings);

  /// No other group of any process has the same.
  const std::string& handle() const { return handle_; }
  Timeout timeout() const { return timeout_; }
  void set_timeout(Timeout timeout) { timeout_ = timeout; }

  /// Held through a reconfigure(), and guards the next two.
  std::mutex& mutex() { return mutex_; }

  /// Uses up `uuid`, and returns this group's place in `handles`. Throws InvalidArgument.
  int claim(std::int64_t uuid, const std::vector<std::string>& handles);

  /// Meets the others that have the same `uuid` and `handles`.
  std::shared_ptr<Runtime> start(std::int64_t uuid, const std::vector<std::string>& handles,
                                 int rank, Timeout timeout) const;

 private:
  const std::shared_ptr<KeyValueStore> store_;
  std::atomic<Timeout> timeout_;
  const std::optional<Settings> settings_;
  const std::string handle_;
  std::mutex mutex_;
  std::set<std::int64_t> used_;
};

}  // namespace halay::dist
