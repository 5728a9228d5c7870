#include "launcher/spawn/mpirun.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <utility>

namespace halay::launcher {
namespace {

constexpr unsigned kSecondsToEnd = 5;

// Handlers do the work, since this process may be blocked in a write that nobody takes.
std::atomic<pid_t> running = 0;
std::atomic<int> interruption = 0;
std::atomic<bool> shares_terminal = false, is_ending = false;

void signal_mpirun(int signal) {
  if (const pid_t pid = running; pid > 0) kill(pid, signal);
}

// mpirun must get only one signal to end: a second makes it abandon its clean-up.
void end_mpirun(int signal) {
  if (is_ending.exchange(true)) return;
  signal_mpirun(signal);
  alarm(kSecondsToEnd);
}

void on_signal(int signal, siginfo_t* info, void* /*context*/) {
  const int saved = errno;
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    signal_mpirun(signal);
  } else if (signal == SIGALRM) {
    if (is_ending) signal_mpirun(SIGKILL);
    if (interruption != 0) Mpirun::die();
  } else if (signal != SIGCHLD) {
    int none = 0;
    interruption.compare_exchange_strong(none, signal);
    const bool has_it = shares_terminal && signal == SIGINT && info->si_code == SI_KERNEL;
    end_mpirun(has_it ? 0 : SIGTERM);
  }
  errno = saved;
}

bool is_in_foreground() {
  const Descriptor terminal(open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC));
  return terminal && tcgetpgrp(terminal.get()) == getpgrp();
}

}  // namespace

Mpirun::Mpirun(const Command& command) {
  sigset_t all, before;
  sigfillset(&all);
  sigprocmask(SIG_BLOCK, &all, &before);
  std::vector<int> handled{SIGALRM, SIGCHLD, SIGINT, SIGPIPE, SIGTERM, SIGUSR1, SIGUSR2};
  // Under nohup, SIGHUP stays ignored.
  if (std::signal(SIGHUP, SIG_IGN) != SIG_IGN) handled.push_back(SIGHUP);
  for (const int signal : handled) static_cast<void>(std::signal(signal, SIG_DFL));

  // In the foreground, mpirun needs the terminal, for the standard input and Ctrl-Z. Otherwise it
  // gets a group of its own, so that a signal to this one does not reach it twice.
  shares_terminal = is_in_foreground();
  Pipe pipe = make_pipe();
  running = spawn(command, SIGTERM, [&] {
    if (!shares_terminal) setpgid(0, 0);
    dup2(pipe.writer.get(), STDOUT_FILENO);
    dup2(pipe.writer.get(), STDERR_FILENO);
    sigprocmask(SIG_SETMASK, &before, nullptr);
  });
  output_ = std::move(pipe.reader);

  struct sigaction action{};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO;
  for (const int signal : handled) {
    sigaction(signal, &action, nullptr);
    sigdelset(&before, signal);
  }
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

std::string Mpirun::read(Duration limit) {
  using namespace std::chrono_literals;
  pollfd ready{output_.get(), POLLIN, 0};
  ::poll(&ready, 1, static_cast<int>(output_ ? limit / 1ms : 1));
  return output_.read_some();
}

std::optional<int> Mpirun::poll() {
  if (int status = 0; !code_ && waitpid(running, &status, WNOHANG) > 0) {
    running = 0;
    code_ = exit_code(status);
    was_killed_ = WIFSIGNALED(status);
  }
  return code_;
}

void Mpirun::release_supervisors() {
  if (!std::exchange(has_released_, true)) signal_mpirun(SIGCONT);
}

void Mpirun::end() {
  if (!code_) end_mpirun(SIGTERM);
}

bool Mpirun::is_interrupted() {
  return interruption != 0;
}

void Mpirun::die() {
  static_cast<void>(std::signal(interruption, SIG_DFL));
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  static_cast<void>(raise(interruption));
  _exit(128 + interruption);  // The first process of a container does not die of it.
}

}  // namespace halay::launcher
