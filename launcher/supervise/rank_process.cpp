#include "launcher/supervise/rank_process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <filesystem>
#include <utility>

#include "launcher/base/signal_queue.h"
#include "runtime/core/processes.h"
#include "runtime/elastic/protocol.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

std::string file_of(pid_t pid, int descriptor) {
  std::error_code ignored;
  return std::filesystem::read_symlink(concat("/proc/", pid, "/fd/", descriptor), ignored);
}

// From the runtime's parent up to the program.
std::vector<pid_t> wrappers_of(pid_t runtime) {
  std::vector<pid_t> chain = ancestors_of(runtime);
  const auto supervisor = std::ranges::find(chain, getpid());
  return {chain.begin(), supervisor == chain.end() ? chain.begin() : supervisor};
}

// Such a wrapper must keep running, or the runtime's writes would block.
bool reads_output_of(pid_t wrapper, pid_t runtime) {
  const std::array outputs{file_of(runtime, STDOUT_FILENO), file_of(runtime, STDERR_FILENO)};
  return std::ranges::any_of(open_files_of(wrapper), [&](const OpenFile& file) {
    return file.target.ends_with("/ptmx") ||
           (!file.is_writable && std::ranges::count(outputs, file.target) > 0);
  });
}

}  // namespace

RankProcess::RankProcess(const Command& command, int input, const std::function<void()>& prepare)
    : input_(file_of(getpid(), input)) {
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
  if (saver_ != 0 && !status_of(saver_).is_alive()) {
    saver_ = 0;
    for (const pid_t pid : wrappers_) kill(pid, SIGTERM);
    for (const pid_t pid : wrappers_) kill(pid, SIGCONT);
  }
  int status = 0;
  pid_t pid = 0;
  while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED)) > 0) {
    if (WIFSTOPPED(status)) {
      wants_terminal_ |= WSTOPSIG(status) == SIGTTIN || WSTOPSIG(status) == SIGTTOU;
      continue;
    }
    remove_openmp_file(pid);
    if (pid == child_ && !status_) status_ = status;
  }
  is_gone_ = pid < 0;
  return status_;
}

bool RankProcess::is_stopped(pid_t runtime) const {
  // Wrappers that ask_to_end() has stopped will go on.
  if (runtime == 0 && (status_ || saver_ != 0)) return false;
  return status_of(runtime != 0 ? runtime : child_).is_stopped();
}

bool RankProcess::handles(int signal, pid_t runtime) const {
  return std::ranges::any_of(runtime != 0 ? std::vector{runtime} : descendants_of(getpid()),
                             [&](pid_t pid) { return has_signal(pid, "SigCgt", signal); });
}

void RankProcess::ask_to_end(int signal, pid_t runtime) {
  if (std::exchange(has_asked_, true)) return;
  if (handles(SIGTERM, runtime) || !handles(signal, runtime)) signal = SIGTERM;
  if (runtime == 0) {
    bystanders_.emplace();
  } else {
    note_bystanders();
    saver_ = runtime;
    wrappers_ = wrappers_of(runtime);
    for (const pid_t pid : wrappers_) {
      if (!reads_output_of(pid, runtime)) kill(pid, SIGSTOP);
    }
  }
  for (const pid_t pid : runtime != 0 ? std::vector{runtime} : descendants_of(getpid())) {
    if (signal == SIGTERM && pid == runtime) {
      sigqueue(pid, SIGTERM, {.sival_int = elastic::kSigtermAsks});
    } else {
      kill(pid, has_signal(pid, "SigIgn", signal) ? SIGTERM : signal);
    }
    kill(pid, SIGCONT);
  }
}

void RankProcess::note_bystanders() {
  if (bystanders_) return;
  bystanders_ = descendants_of(getpid());
  std::erase_if(*bystanders_, [&](pid_t pid) {
    const std::string input = file_of(pid, STDIN_FILENO);
    return input.starts_with("pipe:") && input != input_;
  });
}

void RankProcess::end_bystanders() {
  note_bystanders();
  for (const pid_t pid : descendants_of(getpid())) {
    if (std::ranges::count(*bystanders_, pid) > 0) kill(pid, SIGTERM);
  }
}

void RankProcess::pass_on(int signal, pid_t runtime) const {
  const bool is_for_all = runtime == 0 || signal == SIGSTOP || signal == SIGCONT;
  for (const pid_t pid : descendants_of(getpid())) {
    if (is_for_all || pid == runtime || has_signal(pid, "SigCgt", signal)) kill(pid, signal);
  }
}

void RankProcess::kill_all() const {
  if (!status_) kill(-child_, SIGKILL);
  for (const pid_t pid : descendants_of(getpid())) kill(pid, SIGKILL);
}

void RankProcess::release() const {
  fcntl(lifeline_.reader.get(), F_SETFL, 0);
}

}  // namespace halay::launcher
