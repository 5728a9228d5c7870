#include "launcher/base/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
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

#include "launcher/base/failure.h"
#include "launcher/base/signal_queue.h"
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

void set_variables(const StringList& entries, bool overwrite) {
  for (const std::string& entry : entries) {
    const std::string name = entry.substr(0, entry.find('='));
    if (name == entry) {
      unsetenv(name.c_str());
    } else {
      setenv(name.c_str(), &entry[name.size() + 1], overwrite ? 1 : 0);
    }
  }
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

CapturedProcess::CapturedProcess(const Command& command, Kind kind) {
  Pipe output = make_pipe();
  // A socket, since a write to a pipe would raise SIGPIPE once the child has ended.
  Pipe input = kind == Kind::Lasting ? make_socket_pair() : Pipe{Descriptor(), Descriptor()};
  pid_ = spawn(command, SIGKILL, [&] {
    if (kind == Kind::Lasting) {
      setpgid(0, 0);
      block_only(SIGTERM);
    }
    dup2(input.reader ? input.reader.get() : open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(output.writer.get(), STDOUT_FILENO);
    dup2(output.writer.get(), STDERR_FILENO);
  });
  reader_ = std::move(output.reader);
  reader_.stop_blocking();
  writer_ = std::move(input.writer);
}

CapturedProcess::~CapturedProcess() {
  if (code_) return;
  kill();
  waitpid(pid_, nullptr, 0);
}

void CapturedProcess::kill() const {
  if (!code_) ::kill(pid_, SIGKILL);
}

void CapturedProcess::watch(Poller& poller) const {
  if (code_) return;
  poller.watch(reader_.get());
  if (!unsent_.empty()) poller.watch(writer_.get(), POLLOUT);
}

void CapturedProcess::feed() {
  if (unsent_.empty()) return;
  const ssize_t count =
      ::send(writer_.get(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  if (count >= 0) {
    unsent_.erase(0, count);
  } else if (errno != EAGAIN && errno != EINTR) {
    unsent_.clear();
  }
}

std::optional<int> CapturedProcess::advance() {
  constexpr std::size_t kMostBytes = std::size_t{1} << 20;
  feed();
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

void remove_openmp_file(pid_t pid) {
  unlink(concat("/dev/shm/__KMP_REGISTERED_LIB_", pid, '_', getuid()).c_str());
}

}  // namespace halay::launcher
