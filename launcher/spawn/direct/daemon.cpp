#include "launcher/spawn/direct/daemon.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/base/signal_queue.h"
#include "launcher/hosts/probe.h"
#include "launcher/spawn/direct/rank_variables.h"

namespace halay::launcher {
namespace {

class InputLines {
 public:
  // Waits for it. Nothing at the end of the input.
  std::optional<std::string> next() {
    while (file_ && unread_.find('\n') == std::string::npos) unread_ += file_.read_some();
    const std::size_t end = unread_.find('\n');
    if (end == std::string::npos) return std::nullopt;
    std::string line = unread_.substr(0, end);
    unread_.erase(0, end + 1);
    return line;
  }

  void watch(Poller& poller) const { poller.watch(file_.get()); }

  // After the poller's wait.
  StringList take(const Poller& poller) {
    if (poller.is_ready(file_.get())) unread_ += file_.read_some();
    return take_lines(unread_);
  }

 private:
  Descriptor file_{fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)};
  std::string unread_;
};

// SIGTERM is left pending, since the supervisors tell by that whether every process has got one.
// Ranks start with no signal ignored, as under mpirun.
void block_all_signals() {
  sigset_t signals;
  sigfillset(&signals);
  sigprocmask(SIG_SETMASK, &signals, nullptr);
  for (int signal = 1; signal < NSIG; ++signal) static_cast<void>(std::signal(signal, SIG_DFL));
}

bool is_pending(int signal) {
  sigset_t signals;
  return sigpending(&signals) == 0 && sigismember(&signals, signal) == 1;
}

// Each one's rank, by its process.
using Supervisors = std::map<pid_t, int>;

void start_supervisors(const HostOrder& order, Supervisors& supervisors) {
  set_variables(order.variables, /*overwrite=*/true);
  forget_other_launchers();
  for (const HostOrder::Rank& rank : order.ranks) {
    const pid_t pid = spawn(order.supervisor, /*orphan_signal=*/0, [&] {
      dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      set_variables(rank.variables, /*overwrite=*/true);
      block_only(0);
    });
    supervisors.emplace(pid, rank.number);
  }
}

void obey(const std::string& line, Supervisors& supervisors) {
  if (line != "end" && !line.starts_with("kill ")) {
    start_supervisors(HostOrder::read(line), supervisors);
    return;
  }
  for (const auto& [pid, rank] : supervisors) {
    if (line == "end" || line == "kill " + std::to_string(rank)) kill(pid, SIGKILL);
  }
}

// The processes of a supervisor that is killed die with it, and become this one's children.
class Reaper {
 public:
  Reaper() { prctl(PR_SET_CHILD_SUBREAPER, 1); }

  void reap(Supervisors& supervisors) {
    int status = 0;
    pid_t pid = 0;
    while ((pid = waitpid(-1, &status, WNOHANG)) > 0) {
      const auto ended = supervisors.extract(pid);
      if (!ended) {
        remove_openmp_file(pid);
        continue;
      }
      if (WIFSIGNALED(status)) orphans_end_by_ = Clock::now() + std::chrono::milliseconds(500);
      print_fact({"exited", std::to_string(ended.mapped()), std::to_string(exit_code(status))});
    }
    has_children_ = pid == 0;
  }

  bool awaits_orphans() const { return has_children_ && Clock::now() < orphans_end_by_; }

 private:
  bool has_children_ = false;
  Clock::time_point orphans_end_by_;
};

}  // namespace

std::string HostOrder::write() const {
  StringList words{pack(supervisor), pack(variables)};
  for (const Rank& rank : ranks) append(words, {std::to_string(rank.number), pack(rank.variables)});
  return join(words, " ");
}

HostOrder HostOrder::read(std::string_view line) {
  const StringList words = split(line, " ");
  if (words.size() < 4) throw Failure(EXIT_FAILURE, "the daemon's input is damaged");
  HostOrder order{unpack(words[0]), unpack(words[1]), {}};
  for (std::size_t i = 2; i + 1 < words.size(); i += 2)
    order.ranks.push_back({whole_number(words[i]).value_or(0), unpack(words[i + 1])});
  return order;
}

int run_daemon() {
  InputLines input;
  const StringList probe = unpack(input.next().value_or(""));
  if (!probe.empty()) answer_probe(probe, /*for_ucx=*/true);
  const std::optional<std::string> order = input.next();
  if (!order) return EXIT_FAILURE;  // Another host has failed its check.

  sigset_t child_signal;
  sigemptyset(&child_signal);
  sigaddset(&child_signal, SIGCHLD);
  const SignalQueue children(child_signal);
  block_all_signals();
  Reaper reaper;
  Supervisors supervisors;
  start_supervisors(HostOrder::read(*order), supervisors);
  for (const std::string& line : input.take(Poller())) obey(line, supervisors);
  bool was_terminated = false;
  while (!supervisors.empty() || reaper.awaits_orphans()) {
    Poller poller;
    input.watch(poller);
    poller.watch(children.file());
    poller.wait(std::chrono::milliseconds(200));
    while (children.next()) {
    }
    if (is_pending(SIGTERM) && !std::exchange(was_terminated, true)) print_fact({"terminated"});
    for (const std::string& line : input.take(poller)) obey(line, supervisors);
    reaper.reap(supervisors);
  }
  return EXIT_SUCCESS;
}

}  // namespace halay::launcher
