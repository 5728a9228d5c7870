// The handler of SIGTERM in a DataLoader's worker; see halay/torch/_loader_processes.py. Python's
// own handlers cannot tell who has sent a signal, and do not run while a sample holds the GIL.

#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string>

#include "python/binding/binding.h"

namespace halay::python {
namespace {

// Set before the handler is, and never changed.
struct LoaderProcess {
  pid_t own = 0, rank = 0;
  const char* ranks_program = nullptr;
  struct sigaction torchs_action{};
};

LoaderProcess loader;

// Unlike kill(), this also tells of a process that has yet to be reaped.
bool has_rank_ended() {
  const int saved = errno;
  char first = 0;
  const bool is_gone = readlink(loader.ranks_program, &first, 1) < 0 && errno == ENOENT;
  errno = saved;
  return is_gone;
}

void on_loaders_sigterm(int signal, siginfo_t* info, void* context) {
  const bool is_from_outside = info->si_pid != loader.rank && info->si_pid != loader.own;
  if (is_from_outside && getpid() == loader.own && !has_rank_ended()) return;
  if ((loader.torchs_action.sa_flags & SA_SIGINFO) != 0) {
    loader.torchs_action.sa_sigaction(signal, info, context);
    return;
  }
  sigaction(signal, &loader.torchs_action, nullptr);
  static_cast<void>(std::raise(signal));
}

void leave_sigterm_to(pid_t rank) {
  // It is never freed, since a signal may come while the process exits.
  static const auto* const program = new std::string("/proc/" + std::to_string(rank) + "/exe");
  loader = {.own = getpid(), .rank = rank, .ranks_program = program->c_str()};
  struct sigaction action{};
  action.sa_sigaction = on_loaders_sigterm;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigaction(SIGTERM, nullptr, &loader.torchs_action);
  sigaction(SIGTERM, &action, nullptr);
}

}  // namespace

void bind_loader_signals(py::module_& module) {
  module.def("leave_sigterm_to", leave_sigterm_to);
}

}  // namespace halay::python
