#pragma once

#include <sys/types.h>

#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/base/poller.h"
#include "launcher/base/strings.h"
#include "launcher/hosts/host_list.h"
#include "support/clock.h"

namespace halay::launcher {

/// The hosts in the bytes that a discovery script has printed, each once, in the order of their
/// first lines. Empty if it names none. Throws Failure for anything but a list of hosts.
std::vector<Host> parse_discovered_hosts(std::string bytes, std::optional<int> slots_per_host);

/// Runs the discovery script of an elastic job again and again, and never waits for it.
class Discovery {
 public:
  /// `script` is a file or a shell command. A run that takes longer than `time_limit` is killed
  /// with its process group, and so is one that outlives this object or this process.
  Discovery(std::string script, std::optional<int> slots_per_host, Duration time_limit,
            Duration pause = std::chrono::seconds(1));
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;
  ~Discovery();

  void watch(Poller& poller) const;

  /// Starts, reads and ends runs. Call it after each poll, and several times a second. Returns
  /// whether hosts() has changed. Throws Failure if the shell cannot even start the first run.
  bool advance(Clock::time_point now);

  /// From the last good run. Empty until there has been one, and never afterwards.
  const std::vector<Host>& hosts() const { return hosts_; }

  /// Lines for the user: one when the script goes wrong in a new way, and one when it works again.
  StringList take_messages();

 private:
  class Run;
  enum class Problem { Hangs, Fails, TooMuch, Nonsense, NoHost };

  bool take_result(Run& run, int code, Clock::time_point now);
  void report(Problem problem, const std::string& what, Clock::time_point now);

  const std::string script_;
  const std::optional<int> slots_per_host_;
  const Duration time_limit_;
  const Duration pause_;

  std::unique_ptr<Run> run_;
  Clock::time_point deadline_{};  ///< Of the run, or else of the pause.
  int runs_ = 0;
  std::vector<Host> hosts_;
  std::set<Problem> reported_;  ///< Since the last good run.
  std::deque<Clock::time_point>
      relapses_;  ///< When a working script was lately reported as failing.
  StringList messages_;
};

}  // namespace halay::launcher
