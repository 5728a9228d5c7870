#include "launcher/base/process.h"
#include "launcher/base/failure.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <system_error>
#include <utility>

#include "support/text.h"

namespace halay::launcher {
namespace {

bool is_program(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

std::string own_path() {
  return std::filesystem::read_symlink("/proc/self/exe");
}

std::string find_program(const std::string& program) {
  if (program.find('/') != std::string::npos) {
    if (is_program(program)) return program;
    if (access(program.c_str(), F_OK) == 0)
      throw Failure(126, program + " is not an executable file");
    throw Failure(127, program + ": no such program");
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string candidate = (folder.empty() ? "." : folder) + '/' + program;
    if (is_program(candidate)) return candidate;
  }
  if (is_program(program)) return "./" + program;  // As mpirun does.
  throw Failure(127, program + ": no such program on PATH");
}

void execute(Command command) {
  const std::string path = find_program(command.front());
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(path.c_str(), words.data());
  throw Failure(
      126, "cannot run " + path + ": " +
               (errno == ENOENT ? "its interpreter is missing; check its #! line, also for a CRLF"
                                : system_reason()));
}

pid_t spawn(const Command& command, int orphan_signal, const std::function<void()>& prepare) {
  const pid_t parent = getpid(), child = fork();
  if (child < 0) throw Failure(EXIT_FAILURE, "cannot start " + command[0] + ": " + system_reason());
  if (child > 0) return child;
  prctl(PR_SET_PDEATHSIG, orphan_signal);
  if (getppid() != parent) _exit(EXIT_FAILURE);
  try {
    prepare();
    execute(command);
  } catch (const std::exception& error) {
    tell_user(error.what());
    _exit(code_of(error));
  }
}

CapturedProcess::CapturedProcess(const Command& command) {
  Pipe pipe = make_pipe();
  pid_ = spawn(command, SIGKILL, [&] {
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(pipe.writer.get(), STDOUT_FILENO);
    dup2(pipe.writer.get(), STDERR_FILENO);
  });
  reader_ = std::move(pipe.reader);
  reader_.stop_blocking();
}

CapturedProcess::~CapturedProcess() {
  if (code_) return;
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::optional<int> CapturedProcess::advance() {
  constexpr std::size_t kMostBytes = std::size_t{1} << 20;
  int status = 0;
  if (!code_ && waitpid(pid_, &status, WNOHANG) == pid_) code_ = exit_code(status);
  const std::string more = reader_.read_some();  // All that a pipe holds.
  if (output_.size() < kMostBytes) output_ += more;
  return code_;
}

std::string describe_ending(int status) {
  if (WIFEXITED(status)) return concat("exited with code ", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  return concat("was ended by signal ", signal, " (", strsignal(signal), ')',
                signal == SIGKILL ? ", which is also what a lack of memory causes" : "");
}

int exit_code(int status) {
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace halay::launcher
