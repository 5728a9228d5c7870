#include "launcher/launch.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <system_error>
#include <utility>

#include "runtime/common/job.h"

namespace halay::launcher {
namespace {

// The one that belongs to the MPI of the build, since another would start N worlds of one.
std::string find_mpirun() {
  if (access(HALAY_MPIRUN, X_OK) == 0) return HALAY_MPIRUN;
  return find_program("mpirun");
}

Command mpirun_command(int ranks, const Command& command, bool bind) {
  const std::string count = std::to_string(ranks);
  Command words{find_mpirun(), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np",
                count};
  // Inside an allocation mpirun would spread the ranks over its hosts.
  words.insert(words.end(), {"--host", "localhost:" + count});
  words.insert(words.end(), {std::filesystem::read_symlink("/proc/self/exe"), "--encoded"});
  if (!bind) words.emplace_back("--no-bind");
  for (const std::string& word : command) words.push_back(encode(word));
  return words;
}

bool is_in_foreground() {
  const int terminal = open("/dev/tty", O_RDONLY | O_NOCTTY | O_CLOEXEC);
  if (terminal < 0) return false;
  const bool foreground = tcgetpgrp(terminal) == getpgrp();
  close(terminal);
  return foreground;
}

// mpirun must get only one signal to end: a second makes it abandon its clean-up.
int supervise(pid_t mpirun, const sigset_t& signals, bool shares_terminal) {
  int ending = 0, status = 0;
  while (waitpid(mpirun, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int signal = sigwaitinfo(&signals, &info);
    if (signal < 0 || signal == SIGCHLD) continue;
    const bool ends = signal != SIGUSR1 && signal != SIGUSR2;
    if (ends && std::exchange(ending, signal) != 0) continue;
    const bool has_it = shares_terminal && signal == SIGINT && info.si_code == SI_KERNEL;
    if (!has_it) kill(mpirun, signal);
  }
  if (ending != 0) {
    // Dying of it, rather than exiting, tells a calling shell to stop its script too.
    static_cast<void>(std::signal(ending, SIG_DFL));
    pthread_sigmask(SIG_UNBLOCK, &signals, nullptr);
    static_cast<void>(raise(ending));
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace

int launch_job(int ranks, const Command& command, bool bind) {
  if (const auto job = detect_job(); job && job->size > 1) {
    throw Failure(2, "this is already one of the ranks that mpirun or srun started; leave out -np");
  }
  find_program(command.front());  // One message rather than one from each rank.
  Command words = mpirun_command(ranks, command, bind);
  // mpirun gives every rank a terminal, so a program with a progress line cannot tell by itself.
  setenv("HALAYRUN_TERMINAL", isatty(STDOUT_FILENO) != 0 ? "1" : "0", 1);

  sigset_t signals, before;
  sigemptyset(&signals);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2}) {
    // Under nohup, SIGHUP stays ignored.
    if (signal == SIGHUP && std::signal(signal, SIG_IGN) == SIG_IGN) continue;
    static_cast<void>(std::signal(signal, SIG_DFL));
    sigaddset(&signals, signal);
  }
  pthread_sigmask(SIG_BLOCK, &signals, &before);
  // In the foreground, mpirun needs the terminal, for the standard input and Ctrl-Z. Otherwise it
  // gets a group of its own, so that a signal to this one does not reach it twice.
  const bool shares_terminal = is_in_foreground();
  const pid_t mpirun = fork();
  if (mpirun < 0) throw std::system_error(errno, std::generic_category(), "cannot start mpirun");
  if (mpirun > 0) return supervise(mpirun, signals, shares_terminal);

  if (!shares_terminal) setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGTERM);  // The job ends even if this process gets SIGKILL.
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  execute(std::move(words));
}

}  // namespace halay::launcher
