#include "launcher/supervise/rank_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "launcher/base/signal_queue.h"
#include "runtime/core/processes.h"

namespace halay::launcher {
namespace {

// `field` is one of the masks in /proc/PID/status.
bool has_signal(pid_t pid, const std::string& field, int signal) {
  const std::string text = process_file(pid, "status");
  const std::size_t at = text.find('\n' + field + ':');
  if (at == std::string::npos) return false;
  return ((std::strtoull(&text[at + field.size() + 2], nullptr, 16) >> (signal - 1)) & 1) != 0;
}

}  // namespace

RankProcess::RankProcess(const Command& command, const std::function<void()>& prepare) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);  // Orphans stay among the descendants.
  const int lifeline = lifeline_.reader.get();
  child_ = spawn(command, SIGKILL, [&] {
    setpgid(0, 0);
    // When the pipe's other end closes with the supervisor, the kernel kills the whole group. The
    // copy is for the program to inherit, and keeps clear of the numbers that scripts use.
    fcntl(lifeline, F_SETOWN, -getpid());
    fcntl(lifeline, F_SETSIG, SIGKILL);
    fcntl(lifeline, F_SETFL, O_ASYNC);
    fcntl(lifeline, F_DUPFD, 10);
    prepare();
    block_only(0);
  });
  setpgid(child_, child_);
}

std::optional<int> RankProcess::poll() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    if (pid == child_ && !status_) status_ = status;
  }
  return status_;
}

bool RankProcess::is_stopped(pid_t runtime) const {
  return status_of(runtime != 0 ? runtime : child_).is_stopped();
}

bool RankProcess::handles(int signal, pid_t runtime) const {
  return std::ranges::any_of(runtime != 0 ? std::vector{runtime} : descendants_of(getpid()),
                             [&](pid_t pid) { return has_signal(pid, "SigCgt", signal); });
}

void RankProcess::ask_to_end(int signal, pid_t runtime) {
  if (asked_) return;
  if (handles(SIGTERM, runtime) || !handles(signal, runtime)) signal = SIGTERM;
  if (runtime == 0) {
    asked_ = descendants_of(getpid());
  } else {
    // The scripts above it must not go on to their next command.
    std::vector<pid_t> chain = ancestors_of(runtime);
    const auto supervisor = std::ranges::find(chain, getpid());
    asked_.emplace(std::make_reverse_iterator(supervisor), chain.rend());
    if (supervisor == chain.end()) asked_->clear();
    asked_->push_back(runtime);
  }
  for (const pid_t pid : *asked_) {
    kill(pid, has_signal(pid, "SigIgn", signal) ? SIGTERM : signal);
    kill(pid, SIGCONT);
  }
}

bool RankProcess::is_ending() const {
  return asked_ && std::ranges::any_of(*asked_, [](pid_t pid) {
           return status_of(pid).is_alive() && std::ranges::count(ancestors_of(pid), getpid()) > 0;
         });
}

void RankProcess::signal_group(int signal) const {
  if (!status_) kill(-child_, signal);
}

void RankProcess::kill_all() const {
  signal_group(SIGKILL);
  for (const pid_t pid : descendants_of(getpid())) kill(pid, SIGKILL);
}

void RankProcess::release() const {
  fcntl(lifeline_.reader.get(), F_SETFL, 0);
}

}  // namespace halay::launcher
