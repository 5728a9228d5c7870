#pragma once

#include <halay/store.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/transport/bootstrap.h"

namespace halay::store {

/// Meets the other ranks through the store, and connects to them: by Unix sockets if all are on one
/// host, and otherwise by UCX. The transport keeps the store alive. Every rank must call it.
/// `check` runs again and again while it waits, and may throw to end that.
JobConnection connect(const Rendezvous& rendezvous, const Settings& settings,
                      const std::function<void()>& check = nullptr);

/// The same, where `launched_job` names a launcher's job in which this process has the same rank
/// and size, or is empty. If all ranks name the same one, it returns nothing, and they are to join
/// that.
std::optional<JobConnection> connect(const Rendezvous& rendezvous, const Settings& settings,
                                     const std::string& launched_job,
                                     const std::function<void()>& check = nullptr);

/// One among all ranks of `transport`. Its waits end if a peer is lost, and can be interrupted.
std::unique_ptr<Bootstrap> make_bootstrap(const std::shared_ptr<Transport>& transport, int rank,
                                          int size, const Settings& settings);

}  // namespace halay::store
