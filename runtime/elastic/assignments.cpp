#include "runtime/elastic/assignments.h"

#include <halay/error.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "runtime/core/launch_environment.h"
#include "runtime/core/process.h"
#include "runtime/core/supervisor_link.h"
#include "support/text.h"

namespace halay::elastic {
namespace {

// Each op's wait looks at the assignment, so it is decoded only after news.
struct KnownAssignment {
  const std::string key = assignment_key(number_in(kWorkerVariable).value_or(0));
  std::mutex mutex;  // Guards the rest.
  std::optional<std::uint64_t> news;
  std::optional<Assignment> value;
};

std::atomic<bool> got_sigterm = false;
std::atomic<pid_t> listener_for_sigterm = 0;

void on_sigterm(int signal, siginfo_t* info, void*) {
  // A handler that the program has installed since may call this one, even without `info`.
  struct sigaction action{};
  if (sigaction(signal, nullptr, &action) != 0 || action.sa_sigaction != on_sigterm) return;
  const bool has_value = (action.sa_flags & SA_SIGINFO) != 0 && info->si_code == SI_QUEUE;
  const int value = has_value ? info->si_value.sival_int : 0;
  // The child of a fork, such as a loader of data, has inherited the handler.
  if (value == kSigtermEnds || getpid() != listener_for_sigterm) {
    static_cast<void>(std::signal(signal, SIG_DFL));
    static_cast<void>(std::raise(signal));
    return;
  }
  const int saved = errno;
  if (value == kSigtermAsks || !got_sigterm.exchange(true)) tell_supervisor_in_handler("leaving");
  errno = saved;
}

}  // namespace

std::optional<Assignment> newest_assignment() {
  auto& known = of_this_process<KnownAssignment>();
  const std::scoped_lock lock(known.mutex);
  const std::uint64_t news = count_news();
  if (known.news == news) return known.value;
  known.news = news;
  try {
    if (const auto text = find_in_launcher(known.key)) known.value = decode_assignment(*text);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): end_of_job() tells of that.
  }
  return known.value;
}

std::optional<std::string> end_of_job() {
  const std::optional<Assignment> assignment = newest_assignment();
  if (assignment && assignment->status == Assignment::Status::Over) return assignment->failure;
  if (std::optional<std::string> failure = failure_of_job()) return failure;
  if (!is_supervised()) return "halayrun cannot be reached";
  return std::nullopt;
}

void require_live_round(int round) {
  if (const auto cause = end_of_job()) throw Error(ErrorCode::Aborted, *cause);
  const Assignment assignment = newest_assignment().value_or(Assignment{});
  if (!assignment.failure.empty()) throw Error(ErrorCode::Aborted, assignment.failure);
  if (assignment.status != Assignment::Status::Member || assignment.round != round)
    throw Error(ErrorCode::Aborted, concat("halayrun has ended round ", round));
}

void leave_on_sigterm() {
  struct sigaction action{};
  if (sigaction(SIGTERM, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  listener_for_sigterm = getpid();
  action.sa_sigaction = on_sigterm;
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  sigaction(SIGTERM, &action, nullptr);
}

bool has_got_sigterm() {
  return got_sigterm;
}

}  // namespace halay::elastic
