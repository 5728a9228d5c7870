#include "runtime/transport/store/store_job.h"

#include <halay/error.h>
#include <halay/hooks.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <iterator>

#include "runtime/core/launch_environment.h"
#include "runtime/core/wire.h"
#include "runtime/transport/allgather.h"
#include "runtime/transport/socket/socket_endpoint.h"
#include "runtime/transport/store/exchange.h"
#include "runtime/transport/ucx/ucx_endpoint.h"
#include "support/text.h"

namespace halay::store {
namespace {

// The same for processes that can reach each other's abstract sockets. A pid namespace does not
// matter for that, nor for shared memory. The name tells clones of a running virtual machine apart.
std::string identify_machine() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network{};
  if (stat("/proc/self/ns/net", &network) != 0) network = {};
  return concat(boot, ' ', network.st_ino, ' ', machine_name());
}

// What a rank says in the first round.
struct Introduction {
  std::string machine, host_id, host_name, launched_job;

  bool shares_host_with(const Introduction& other) const {
    return machine == other.machine && host_id == other.host_id;
  }
};

std::vector<Introduction> introduce(const Rendezvous& rendezvous, const Introduction& own,
                                    StartWait& wait) {
  const std::string bytes =
      Writer().put(own.machine, own.host_id, own.host_name, own.launched_job).take();
  std::vector<Introduction> all;
  for (const std::string& each : exchange(rendezvous, "machines", bytes, wait)) {
    Introduction& other = all.emplace_back();
    Reader(each).fill(other.machine, other.host_id, other.host_name, other.launched_job);
  }
  return all;
}

// Every rank's address. If a rank has a problem instead, all throw it.
std::vector<std::string> exchange_addresses(const Rendezvous& rendezvous, const std::string& own,
                                            const std::string& problem, StartWait& wait) {
  std::vector<std::string> addresses, problems;
  for (const std::string& each :
       exchange(rendezvous, "addresses", Writer().put(own, problem).take(), wait)) {
    Reader(each).fill(addresses.emplace_back(), problems.emplace_back());
  }
  const auto first = std::ranges::find_if_not(problems, &std::string::empty);
  if (first == problems.end()) return addresses;
  throw Error(ErrorCode::Aborted, concat(format_ranks(ranks_with(problems, *first)), ": ", *first));
}

// Rank 0 may host the store, and others may need it after rank 0's start is over.
std::shared_ptr<Transport> with_store(std::shared_ptr<Transport> transport,
                                      std::shared_ptr<KeyValueStore> store) {
  struct Both {
    std::shared_ptr<KeyValueStore> store;
    std::shared_ptr<Transport> transport;
  };
  const auto both = std::make_shared<Both>(Both{std::move(store), std::move(transport)});
  return {both, both->transport.get()};
}

}  // namespace

std::optional<JobConnection> connect(const Rendezvous& rendezvous, const Settings& settings,
                                     const std::string& launched_job,
                                     const std::function<void()>& check) {
  StartWait wait(rendezvous.rank, rendezvous.timeout, settings, check);
  const Introduction own{identify_machine(), settings.host_id,
                         settings.host_id.empty() ? machine_name() : settings.host_id,
                         launched_job};
  const std::vector<Introduction> all = introduce(rendezvous, own, wait);
  const auto all_have_same = [&](std::string Introduction::* field) {
    return std::ranges::count(all, own.*field, field) == std::ssize(all);
  };
  if (!launched_job.empty() && all_have_same(&Introduction::launched_job)) return std::nullopt;

  const bool is_one_machine = all_have_same(&Introduction::machine);
  const bool is_one_host = is_one_machine && all_have_same(&Introduction::host_id);
  std::unique_ptr<Endpoint> endpoint;
  std::string problem;
  try {
    endpoint = is_one_host ? sockets::open_endpoint(rendezvous.size)
                           : ucx::open_endpoint(rendezvous.size, is_one_machine);
  } catch (const Error& error) {
    problem = error.reason();
  }
  const std::vector<std::string> addresses =
      exchange_addresses(rendezvous, endpoint ? endpoint->address() : "", problem, wait);

  std::vector<Peer> peers;
  peers.reserve(all.size());
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    peers.push_back({all[rank].host_name, all[rank].shares_host_with(own), addresses[rank]});
  }
  const std::shared_ptr<Transport> transport =
      with_store(endpoint->connect(rendezvous.rank, peers, wait), rendezvous.store);
  return JobConnection{make_bootstrap(transport, rendezvous.rank, rendezvous.size, settings),
                       transport, own.machine,
                       is_one_host ? TransportKind::Socket : TransportKind::Ucx};
}

JobConnection connect(const Rendezvous& rendezvous, const Settings& settings,
                      const std::function<void()>& check) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): no launched job is named.
  return *connect(rendezvous, settings, "", check);
}

std::unique_ptr<Bootstrap> make_bootstrap(const std::shared_ptr<Transport>& transport, int rank,
                                          int size, const Settings& settings) {
  return std::make_unique<ChannelBootstrap>(
      Channel(transport, *Group::world(rank, size), Traffic::Setup), settings, [transport] {
        transport->check_peers();
        if (const InterruptionCheck check = interruption_check()) check();
      });
}

}  // namespace halay::store
