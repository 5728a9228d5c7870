#include "launcher/spawn/mpirun/mpirun.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <utility>

#include "launcher/base/signal_queue.h"
#include "launcher/hosts/network.h"
#include "launcher/hosts/probe.h"
#include "launcher/spawn/mpirun/command.h"
#include "launcher/spawn/mpirun/messages.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "runtime/core/resources.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// mpirun kills the ranks within a second of a signal. So it gets a process group of its own, and
// SIGTERM stays blocked, which a scheduler may send to every process. This one ends it.
constexpr int kEndSignal = SIGHUP;

class Mpirun final : public Spawner {
 public:
  Mpirun(const Options& options, MpiInstallation mpi)
      : mpi_(std::move(mpi)), plan_(make_plan(options, mpi_)) {}

  const Plan& plan() const override { return plan_; }

  std::string describe() const override { return with_settings(plan_, plan_.command); }

  // Open MPI 5 takes 3 descriptors for each rank, and 12 KiB. 4.1 reserves megabytes.
  std::optional<std::string> find_shortage(bool after_failure) const override {
    int ranks = 0;
    for (const Host& host : plan_.hosts) ranks += is_this_host(host.name) ? host.slots : 0;
    const int files = 24 + 3 * ranks + static_cast<int>(plan_.hosts.size());
    if (auto problem = lack_of_descriptors(after_failure ? 2 * files : files)) return problem;
    const std::uintmax_t bytes = kLeastTemporaryBytes + (std::uintmax_t{12} << 10) * ranks;
    return lack_of_temporary_space(after_failure ? 64 * bytes : bytes);
  }

  StringList check_hosts(const StringList& interfaces, Duration limit) override {
    if (plan_.method == Plan::Method::Ssh)
      return probe_hosts(plan_.hosts, {plan_.ssh}, interfaces, limit).network;
    return plan_.hosts.size() > 1 ? interfaces : StringList();
  }

  void start(SupervisorConfig config) override {
    for (const char* name : {"PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"}) {
      const char* value = std::getenv(name);  // mpirun changes these.
      config.variables.push_back(name + (value != nullptr ? std::string("=") + value : ""));
    }
    // Otherwise a rank of Open MPI 5 aborts when a TCP connection closes, and cannot save.
    if (plan_.hosts.size() > 1 && mpi_.major_version >= 5)
      config.defaults = {"OMPI_MCA_mpi_ft_enable=1"};
    setenv(SupervisorConfig::kVariable, config.write().c_str(), 1);
    // These are part of the plan's ssh, and mpirun would add them to the agent's words again.
    for (const char* name : {"OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args",
                             "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"}) {
      if (plan_.method == Plan::Method::Ssh) unsetenv(name);
    }

    Pipe pipe = make_pipe();
    pid_ = spawn(plan_.command, kEndSignal, [&] {
      setpgid(0, 0);
      if (!plan_.spawner_takes_input) dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      dup2(pipe.writer.get(), STDOUT_FILENO);
      dup2(pipe.writer.get(), STDERR_FILENO);
      static_cast<void>(std::signal(kEndSignal, SIG_DFL));
      block_only(SIGTERM);
    });
    output_ = std::move(pipe.reader);
    output_.stop_blocking();
  }

  void watch(Poller& poller) const override { poller.watch(output_.get()); }

  std::vector<SpawnerMessage> receive() override {
    if (status_) return {};
    int status = 0;
    const bool has_ended = waitpid(pid_, &status, WNOHANG) == pid_;
    const std::string text = output_.read_some();  // All that a pipe holds.
    const Clock::time_point now = Clock::now();
    if (!text.empty()) last_text_ = now;
    std::vector<SpawnerMessage> messages = parser_.take(text);
    if (has_ended || now - last_text_ > 1s)
      std::ranges::move(parser_.flush(has_ended), std::back_inserter(messages));
    if (now - last_look_ > 200ms) {
      last_look_ = now;
      if (has_signal(pid_, "ShdPnd", SIGTERM))
        messages.push_back({.text = "", .was_terminated = true});
    }
    if (has_ended) {
      status_ = status;
      output_ = Descriptor();
    } else if (told_to_end_ && now - *told_to_end_ > 5s) {
      kill(pid_, SIGKILL);  // It would wait for a lost host without a limit.
    }
    return messages;
  }

  std::optional<int> status() const override { return status_; }

  // A second signal would make it abandon its clean-up.
  void end() override {
    if (status_ || told_to_end_) return;
    told_to_end_ = Clock::now();
    kill(pid_, kEndSignal);
  }

 private:
  MpiInstallation mpi_;
  Plan plan_;
  pid_t pid_ = -1;
  Descriptor output_;
  MpirunMessageParser parser_;
  Clock::time_point last_text_, last_look_;
  std::optional<Clock::time_point> told_to_end_;
  std::optional<int> status_;
};

}  // namespace

std::unique_ptr<Spawner> make_mpirun(const Options& options, const MpiInstallation& mpi) {
  return std::make_unique<Mpirun>(options, mpi);
}

}  // namespace halay::launcher
