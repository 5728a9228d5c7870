#pragma once

#include <halay/settings.h>

#include <string>
#include <vector>

#include "runtime/core/membership.h"
#include "runtime/transport/transport.h"

namespace halay {

/// How ranks exchange a few bytes while they set up. Its calls block, and every rank must make them
/// in the same order.
class Bootstrap {
 public:
  virtual ~Bootstrap() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  /// Every rank's bytes, by rank. Throws Timeout at the deadline.
  virtual std::vector<std::string> allgather(const std::string& bytes,
                                             Clock::time_point deadline) = 0;

  /// The functions below wait for 30 minutes. This lets settings lengthen or lift that limit.
  void limit_waits(const Settings& settings) { limit_ = limit_of(settings); }
  Clock::time_point next_deadline() const;

 private:
  static Duration limit_of(const Settings& settings);

  Duration limit_ = limit_of({});  // 0 for none.
};

/// All that a runtime needs of its job.
struct JobConnection {
  std::unique_ptr<Bootstrap> bootstrap;
  std::shared_ptr<Transport> transport;  ///< It counts ranks as the bootstrap does.
  std::string machine;                   ///< The same for the ranks that can share memory.
  TransportKind kind = TransportKind::Mpi;
};

/// Bootstrap::allgather(), until next_deadline().
std::vector<std::string> allgather(Bootstrap& ranks, const std::string& bytes);

void barrier(Bootstrap& ranks);

/// Whether any rank gave true.
bool any_rank(Bootstrap& ranks, bool own);

/// The ranks that gave `value` to an allgather.
std::vector<int> ranks_with(const std::vector<std::string>& values, const std::string& value);

/// Each rank gives its own problem or none. All get the first, as "rank 2: ...", or nothing.
std::string first_problem(Bootstrap& ranks, const std::string& problem);

/// What an implementation of Bootstrap::allgather() does at its deadline.
[[noreturn]] void throw_setup_timeout();

}  // namespace halay
