#include "launcher/supervise/supervisor.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <optional>
#include <thread>

#include "launcher/base/descriptor.h"
#include "launcher/base/environment.h"
#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/hosts/network.h"
#include "launcher/output/frames.h"
#include "launcher/placement/binding.h"
#include "launcher/supervise/abort_delay.h"
#include "launcher/supervise/sentinel.h"
#include "launcher/supervise/supervisor_config.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

void send_frames(std::string_view frames) {
  // No more at once than a pipe takes whole, so that no reader sees a part of a frame.
  while (!frames.empty() && write_all(STDERR_FILENO, frames.substr(0, PIPE_BUF)))
    frames.remove_prefix(std::min<std::size_t>(frames.size(), PIPE_BUF));
}

// mpirun may end the job as soon as this process has exited.
void wait_until_read() {
  int unread = 0;
  for (int turn = 0; turn < 1000 && ioctl(STDERR_FILENO, FIONREAD, &unread) == 0 && unread > 0;
       ++turn)
    std::this_thread::sleep_for(1ms);
}

// A terminal, as mpirun would give it, so that the program does not hold its lines back.
Pipe make_terminal() {
  Descriptor master(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  if (!master || unlockpt(master.get()) != 0) return make_pipe();
  Descriptor slave(open(ptsname(master.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios mode{};
  if (!slave || tcgetattr(slave.get(), &mode) != 0) return make_pipe();
  cfmakeraw(&mode);
  tcsetattr(slave.get(), TCSANOW, &mode);
  return {std::move(master), std::move(slave)};
}

Descriptor listen_to_runtime() {
  Descriptor own(socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  auto* const general = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof(address);
  // Without a name, the kernel chooses an abstract one.
  if (bind(own.get(), general, sizeof(sa_family_t)) == 0 &&
      getsockname(own.get(), general, &size) == 0)
    setenv(kLauncherSocket, address.sun_path + 1, 1);
  return own;
}

class Supervisor {
 public:
  int run(const SupervisorConfig& config, const Command& command, bool bind) {
    int code = 0;
    try {
      start(config, command, bind);
      code = watch(config.heartbeat);
    } catch (const std::exception& error) {
      code = code_of(error);
      report({"problem", std::to_string(code), error.what()});
      sentinel_.reset();
    }
    if (config.version != HALAY_VERSION) {
      wait_until_read();
      return code;
    }
    take_signals();
    released_ = !config.has_other_hosts;
    report({"done"});
    wait_until_read();
    linger();
    return code;
  }

 private:
  void report(const StringList& words) const { send_frames(make_report(rank_, words)); }

  void apply(const SupervisorConfig& config) {
    if (config.version != HALAY_VERSION) {
      throw Failure(EXIT_FAILURE,
                    concat("that host has Halay ", HALAY_VERSION, ", and this host has ",
                           config.version, ". Install one version everywhere."));
    }
    unsetenv(SupervisorConfig::kVariable);
    for (const std::string& entry : config.restored) {
      const std::string name = entry.substr(0, entry.find('='));
      if (name == entry) {
        unsetenv(name.c_str());
      } else {
        setenv(name.c_str(), &entry[name.size() + 1], 1);
      }
    }
    if (chdir(config.folder.c_str()) != 0 && number_in("OMPI_COMM_WORLD_LOCAL_RANK") == 0) {
      report({"note", concat("its host has no folder ", quote(config.folder), " (", system_reason(),
                             "), so the ranks there start in the home folder.")});
    }
    use_network(config.network);
    if (config.delays_aborts) abort_delay_.impose();
  }

  void start(const SupervisorConfig& config, const Command& command, bool bind) {
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    signals_ = Descriptor(signalfd(-1, &all, SFD_NONBLOCK | SFD_CLOEXEC));
    apply(config);
    find_program(command.front());
    const Binding binding = bind_rank(bind);
    if (!binding.warning.empty()) report({"note", binding.warning});
    if (config.has_other_hosts) sentinel_.emplace(make_report(rank_, {"killed"}));
    notices_ = listen_to_runtime();
    Pipe out = make_terminal(), err = make_pipe();
    // Reported before the program runs, since it may kill this process too.
    report({"started", machine_name(), binding.description});
    child_ = spawn(command, SIGKILL, [&] {
      dup2(out.writer.get(), STDOUT_FILENO);
      dup2(err.writer.get(), STDERR_FILENO);
      sigprocmask(SIG_SETMASK, &before, nullptr);
    });
    out_ = std::move(out.reader);
    err_ = std::move(err.reader);
  }

  // Returns whether there was anything.
  bool relay() {
    const std::string frames = make_frames(rank_, Stream::Out, out_.read_some());
    std::string errors = err_.read_some();
    if (const auto notice = abort_delay_.take_notice(errors)) report(*notice);
    const std::string more = make_frames(rank_, Stream::Err, errors);
    send_frames(frames + more);
    relayed_ += std::ssize(frames) + std::ssize(more);
    for (std::string stage; !(stage = notices_.read_some()).empty();) {
      if (stage == "init" || stage == "ready" || stage == "finalize" || stage == "broken")
        report({stage});
    }
    return !frames.empty() || !more.empty();
  }

  // mpirun signals a rank's whole process group. Anyone else may have meant the program.
  void take_signals() {
    signalfd_siginfo info{};
    while (read(signals_.get(), &info, sizeof(info)) > 0) {
      const auto signal = static_cast<int>(info.ssi_signo);
      const auto sender = static_cast<pid_t>(info.ssi_pid);
      if (sender == daemon_) {
        ordered_ |= signal == SIGTERM || signal == SIGINT;
        released_ |= signal == SIGCONT;
        if (ordered_) sentinel_.reset();  // The SIGKILL that follows is no failure.
      } else if (signal != SIGCHLD && child_ > 0 && getpgid(sender) != getpgrp()) {
        kill(child_, signal);
      }
    }
  }

  void wait(Duration limit) const {
    std::array<pollfd, 5> files{{{STDERR_FILENO, 0, 0},
                                 {out_.get(), POLLIN, 0},
                                 {err_.get(), POLLIN, 0},
                                 {notices_.get(), POLLIN, 0},
                                 {signals_.get(), POLLIN, 0}}};
    poll(files.data(), files.size(), static_cast<int>(limit / 1ms));
    // Without its daemon, nobody else would ever end this rank.
    if (files[0].revents != 0) kill(getpgrp() == getpid() ? 0 : getpid(), SIGKILL);
  }

  int wait_for_end(Duration heartbeat) {
    for (Clock::time_point beat = Clock::now();;) {
      wait(heartbeat);
      relay();
      take_signals();
      for (int status = 0; waitpid(child_, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0;) {
        if (WIFEXITED(status) || WIFSIGNALED(status)) return status;
        report({WIFSTOPPED(status) ? "stopped" : "continued"});
      }
      if (Clock::now() - beat < heartbeat) continue;
      beat = Clock::now();
      report({"alive"});
    }
  }

  // Waits until halayrun has all the output. The wait is limited, since mpirun learns of the rank's
  // end only when this process exits.
  void linger() {
    const Clock::time_point deadline = Clock::now() + std::min<Duration>(3s + relayed_ * 1us, 60s);
    for (Descriptor* source : {&out_, &err_, &notices_}) *source = Descriptor();
    while (!released_ && !ordered_ && Clock::now() < deadline) {
      wait(100ms);
      take_signals();
    }
  }

  int watch(Duration heartbeat) {
    const int status = wait_for_end(heartbeat);
    child_ = -1;
    take_signals();
    relay();
    report({"ended", std::to_string(status), ordered_ ? "1" : "0"});
    sentinel_.reset();
    // The program's own children, such as a tee, may hold its output open.
    const Clock::time_point deadline = Clock::now() + (status == 0 ? 5s : 200ms);
    while ((out_ || err_) && Clock::now() < deadline) {
      wait(50ms);
      take_signals();
      relay();
    }
    // A slow reader may have used up that time. The program's own last output is at most what a
    // pipe
    // holds, which these turns are enough for.
    for (int turn = 0; turn < 32 && relay(); ++turn) {
    }
    return exit_code(status);
  }

  int rank_ = number_in("OMPI_COMM_WORLD_RANK").value_or(0);
  pid_t daemon_ = getppid(), child_ = -1;
  bool ordered_ = false;  // mpirun has told the rank to end.
  bool released_ = false;
  AbortDelay abort_delay_;
  std::optional<Sentinel> sentinel_;
  std::int64_t relayed_ = 0;  // Bytes.
  Descriptor signals_, notices_, out_, err_;
};

}  // namespace

int supervise_rank(const StringList& arguments) {
  const bool bind = arguments.at(0) != "--no-bind";
  Command command(arguments.begin() + (bind ? 0 : 1), arguments.end());
  std::ranges::transform(command, command.begin(), decode);
  // Nobody listens if the command of a dry run was run by hand.
  if (!any_is_set({SupervisorConfig::kVariable}))
    wrap_rank(std::move(command), bind, /*verbose=*/false);
  return Supervisor().run(SupervisorConfig::read(variable(SupervisorConfig::kVariable)), command,
                          bind);
}

}  // namespace halay::launcher
