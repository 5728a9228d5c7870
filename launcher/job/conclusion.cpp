#include "launcher/job/conclusion.h"

#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdlib>

#include "launcher/base/signal_queue.h"
#include "launcher/job/job_signals.h"

namespace halay::launcher {
namespace {

// Returns the exit code.
int write_last_lines(const JobLoop& loop, const Outcome& outcome) {
  const auto say = [&](const std::string& text) {
    loop.relay.console().interject("halayrun: " + text + '\n');
  };
  if (outcome.missing_timeline) say(*outcome.missing_timeline);
  if (loop.grace.signal() != 0) {
    if (outcome.bad_ending) say(*outcome.bad_ending);
    return EXIT_FAILURE;
  }
  const std::optional<std::string> lost_output = loop.relay.explain_lost_output();
  if (lost_output) say(*lost_output);
  if (outcome.failure) {
    if (!outcome.caller_names_failure) say(outcome.failure->what());
    return outcome.failure->code;
  }
  if (!lost_output && loop.relay.are_files_whole()) return EXIT_SUCCESS;
  say("the job itself has succeeded, but some of its output is lost.");
  return EXIT_FAILURE;
}

// A reader may take its time, unless the user wants the job to end.
void drain(const JobLoop& loop) {
  using namespace std::chrono_literals;
  const auto has_unsent = [&] {
    return loop.relay.writer().queued() > 0 || (loop.caller && loop.caller->has_unsent());
  };
  for (std::optional<Duration> deadline; has_unsent(); loop.step()) {
    if (loop.grace.signal() != 0 && !deadline)
      deadline = loop.now + (loop.grace.is_over() ? 1s : 5s);
    if (deadline && loop.now >= *deadline) break;
  }
}

}  // namespace

int conclude(const JobLoop& loop, const std::function<Outcome()>& judge) {
  loop.relay.console().finish();
  while (loop.relay.writer().queued() > 0 && loop.grace.signal() == 0) loop.step();
  if (loop.relay.writer().error() == EPIPE) loop.grace.take_signal(SIGPIPE, loop.now);
  const int code = write_last_lines(loop, judge());
  drain(loop);
  if (loop.grace.signal() == SIGPIPE && is_ignored(SIGPIPE)) return EXIT_FAILURE;
  if (loop.grace.signal() != 0) die_of(loop.grace.signal());
  return code;
}

}  // namespace halay::launcher
