#include "launcher/supervise/timeline_observer.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <sstream>

#include "launcher/base/failure.h"
#include "launcher/supervise/runtime_socket.h"
#include "runtime/core/processes.h"
#include "runtime/core/supervisor_link.h"
#include "support/text.h"
#include "timeline/record/late_exit.h"

namespace halay::launcher {
namespace {

void observe(RuntimeSocket& runtime, pid_t program, const std::string& path) {
  bool has_called_init = false, has_init_failed = false;
  for (bool is_alive = true; is_alive;) {
    Poller poller;
    runtime.watch(poller);
    poller.wait(std::chrono::milliseconds(20));
    is_alive = status_of(program).is_alive();
    for (const StringList& notice : runtime.receive()) {
      if (notice[0] == "timeline") return;
      has_called_init = true;
      has_init_failed = notice[0] == "init" || notice[0] == "error" ||
                        (has_init_failed && notice[0].starts_with("final"));
    }
  }
  tell_user(explain_missing_timeline(path, has_called_init, has_init_failed));
}

struct TimelineEnd {
  int rank = -1;
  Duration::rep time = 0;
  std::string path;

  explicit TimelineEnd(const std::string& notice) {
    std::istringstream fields(notice);
    std::getline((fields >> rank >> time).ignore(), path, '\0');
  }
};

}  // namespace

void add_failure_to_timeline(const std::string& own, const std::string& failed, int code) {
  const TimelineEnd here(own), there(failed);
  if (here.rank == 0 && here.path == there.path)
    timeline::append_exit(here.path, there.rank, Duration(there.time), code);
}

std::string explain_missing_timeline(const std::string& path, bool has_called_init,
                                     bool has_init_failed) {
  const char* reason = "the program did not call Halay's init()";
  if (has_called_init) reason = "the program gave init() settings of its own, without a timeline";
  if (has_init_failed) reason = "init() did not succeed";
  return concat("no timeline was written to ", quote(path), ", since ", reason, '.');
}

void observe_timeline(const std::string& path) {
  const pid_t program = getpid();
  RuntimeSocket runtime(kObserverSocket, program);
  // A grandchild, so that the program finds no child that it has not started.
  const pid_t child = fork();
  if (child < 0) throw Failure(EXIT_FAILURE, "cannot start a process: " + system_reason());
  if (child > 0) {
    waitpid(child, nullptr, 0);
    return;
  }
  if (fork() == 0) {
    close(STDIN_FILENO);
    observe(runtime, program, path);
  }
  _exit(EXIT_SUCCESS);
}

}  // namespace halay::launcher
