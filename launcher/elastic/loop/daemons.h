#pragma once

#include <future>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/elastic/actions.h"
#include "launcher/hosts/probe.h"
#include "launcher/supervise/supervisor_config.h"

namespace halay::launcher {

/// Starts the supervisors of an elastic job. A host is checked, and gets a daemon, when a worker is
/// to start there. The daemon ends with its last supervisor. No call blocks.
class Daemons {
 public:
  struct News {
    std::vector<std::pair<int, Loss>> unstarted;  ///< Unless their supervisors have connected.
    StringList terminated;                        ///< Hosts whose daemons have got SIGTERM.
    std::string text;                             ///< Lines for the user.
  };

  struct Setup {
    Login login;
    Command supervisor;
    SupervisorConfig config;  ///< Without the network.
    StringList interfaces;
    bool verbose = false;
  };

  explicit Daemons(Setup setup) : setup_(std::move(setup)) {}

  void start(const Actions::Start& worker);

  /// Kills its supervisor, or keeps that from being started.
  void kill(int number);

  void watch(Poller& poller) const;

  /// Call after each wait, and after start().
  News advance();

  bool have_all_ended() const { return daemons_.empty(); }

 private:
  // It goes through these stages: the look-up of its name, its check, and then its work.
  struct Daemon {
    std::string host;
    std::future<bool> is_this_host{};
    std::unique_ptr<HostCheck> check{};
    std::optional<HostNetwork> network{};
    std::unique_ptr<CapturedProcess> process{};
    std::optional<StringList> variables{};    // For all supervisors, once the network is chosen.
    std::map<int, Actions::Start> workers{};  // Those whose ends it has not reported.
    std::set<int> ordered{};
    std::map<int, Clock::time_point> killed{};
  };

  void check_host(Daemon& daemon);
  void choose_network(Daemon& daemon, News& news);
  void send_orders(Daemon& daemon) const;
  bool listen(Daemon& daemon, News& news, std::vector<Actions::Start>& again) const;

  Setup setup_;
  Listener listener_;  // For the checks, while there are any.
  std::list<Daemon> daemons_;
  bool has_started_any_ = false;
  StringList last_network_;
};

}  // namespace halay::launcher
