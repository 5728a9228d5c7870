#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/base/poller.h"
#include "launcher/spawn/plan.h"
#include "launcher/supervise/supervisor_config.h"

namespace halay::launcher {

/// Something that a spawner has said, with the facts in it that no supervisor can report.
struct SpawnerMessage {
  struct End {
    int rank, code;
  };

  std::string text;
  bool is_redundant = false;    ///< It is harmless, or halayrun's last line says it better.
  bool was_terminated = false;  ///< It has got SIGTERM, and leaves the ending to halayrun.
  std::string lost_host{};
  bool lacks_daemon = false;       ///< One could not be started, and its host is not said.
  std::optional<End> aborted{};    ///< By MPI_Abort.
  std::optional<End> unstarted{};  ///< Its supervisor could not be run. The code is a shell's.
  /// Without MPI, the job goes on unless these ranks' supervisors are missing too.
  std::vector<int> without_daemon{};  ///< Their host's daemon has died, or the connection to it.
  std::optional<End> exited{};        ///< Its supervisor has ended.
};

/// What starts a supervisor for each rank. Output, input, signals and the ranks' fates do not pass
/// through it. It may end the whole job as soon as one supervisor exits.
class Spawner {
 public:
  virtual ~Spawner() = default;

  virtual const Plan& plan() const = 0;

  /// The commands that it runs, for --dry-run and --verbose.
  virtual std::string describe() const = 0;

  /// What this host lacks for the job, if anything. `after_failure`, a narrow margin counts too.
  virtual std::optional<std::string> find_shortage(bool after_failure) const = 0;

  /// Before start(). Returns the network for the job, on the `interfaces` if any are given. Each
  /// host has `limit` to answer. Throws Failure, naming the hosts at fault.
  virtual StringList check_hosts(const StringList& interfaces, Duration limit) = 0;

  /// Throws Failure.
  virtual void start(SupervisorConfig config) = 0;

  virtual void watch(Poller& poller) const = 0;

  /// What it has said since the last call. Call it several times a second.
  virtual std::vector<SpawnerMessage> receive() = 0;

  /// As waitpid gives it, once the spawner has ended and all that it said has been received.
  virtual std::optional<int> status() const = 0;

  /// Makes it end the job, and itself within seconds.
  virtual void end() = 0;
};

}  // namespace halay::launcher
