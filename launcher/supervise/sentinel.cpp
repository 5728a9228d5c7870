#include "launcher/supervise/sentinel.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <utility>

#include "launcher/base/failure.h"

namespace halay::launcher {

Sentinel::Sentinel(std::string_view frames) {
  Pipe pipe = make_pipe();
  pid_ = fork();
  if (pid_ < 0) throw Failure(EXIT_FAILURE, "cannot start a process: " + system_reason());
  if (pid_ > 0) {
    setpgid(pid_, pid_);
    pipe_ = std::move(pipe.writer);
    return;
  }
  prctl(PR_SET_NAME, "halay-sentinel");
  pipe.writer = Descriptor();
  close(STDIN_FILENO);
  pollfd closed{pipe.reader.get(), POLLIN, 0};
  while (poll(&closed, 1, -1) <= 0) {
  }
  write_all(STDERR_FILENO, frames);
  _exit(EXIT_SUCCESS);
}

Sentinel::~Sentinel() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

}  // namespace halay::launcher
