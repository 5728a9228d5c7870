#include "launcher/hosts/discovery.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <system_error>
#include <utility>

#include "launcher/base/descriptor.h"
#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/base/signal_queue.h"
#include "support/text.h"
#include "support/text_file.h"

namespace halay::launcher {
namespace {

constexpr std::size_t kMostScriptOutput = std::size_t{1} << 20;

// Linux signals only the child itself when halayrun is killed. This shell passes that on to all
// that the script has started.
constexpr const char* kGroupLeader = R"(trap 'kill -s KILL 0' TERM; /bin/sh -c "$1" & wait $!)";

// A file needs neither "./" nor quotes.
std::string as_shell_command(const std::string& script) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(script, ignored)) return script;
  return for_shell({std::filesystem::path(".") / script});
}

// Where programs put the cause of their failure.
std::string last_line(const std::string& errors) {
  constexpr std::size_t kShown = 200;
  const StringList lines = split(errors, "\r\n");
  return lines.empty() ? "" : ", after " + quote(lines.back().substr(0, kShown));
}

}  // namespace

std::vector<Host> parse_discovered_hosts(std::string bytes, std::optional<int> slots_per_host) {
  std::string text;
  try {
    text = decode_text(std::move(bytes));
  } catch (const TextFileError& error) {
    throw Failure(kUsage, error.what());
  }
  std::vector<Host> hosts;
  std::map<std::string, int> slots_of;
  for (Host& host : parse_host_lines(text, "line ", slots_per_host.value_or(0))) {
    // So a stray word, such as "Unauthorized", is not taken for the only host.
    if (host.slots == 0) {
      throw Failure(kUsage, concat(quote(host.name), " has no number of slots; print ", host.name,
                                   ":N, or give --slots-per-host"));
    }
    const auto [known, is_new] = slots_of.emplace(lower_case(host.name), host.slots);
    if (known->second != host.slots) {
      throw Failure(kUsage,
                    concat(host.name, " has both ", known->second, " and ", host.slots, " slots"));
    }
    if (is_new) hosts.push_back(std::move(host));
  }
  return hosts;
}

// One run of the script. Its end kills whatever the script has left in its process group.
class Discovery::Run {
 public:
  explicit Run(const std::string& script) {
    Pipe output = make_pipe();
    Pipe errors = make_pipe();
    pid_ = spawn({"/bin/sh", "-c", kGroupLeader, "sh", as_shell_command(script)}, SIGTERM, [&] {
      setsid();  // Without a terminal, a prompt for a password fails at once.
      static_cast<void>(std::signal(SIGTERM, SIG_DFL));
      static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
      block_only(0);
      dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
      dup2(output.writer.get(), STDOUT_FILENO);
      dup2(errors.writer.get(), STDERR_FILENO);
    });
    output_pipe_ = std::move(output.reader);
    error_pipe_ = std::move(errors.reader);
    output_pipe_.stop_blocking();
    error_pipe_.stop_blocking();
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  ~Run() {
    kill(pid_, SIGKILL);  // It may not have made its group yet.
    kill(-pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);  // Only the leading shell, which cannot be stuck in a device.
  }

  void watch(Poller& poller) const {
    poller.watch(output_pipe_.get());
    poller.watch(error_pipe_.get());
  }

  // The exit code, once the script has exited and its output has ended. A filter that it has
  // started may print the rest after its exit.
  std::optional<int> advance() {
    // The child stays a zombie, so that no other process can get the number of its group.
    siginfo_t ending{};
    waitid(P_PID, pid_, &ending, WEXITED | WNOHANG | WNOWAIT);
    read_all(output_pipe_, output_);
    read_all(error_pipe_, errors_);
    if (ending.si_pid == 0 || output_pipe_) return std::nullopt;
    return ending.si_code == CLD_EXITED ? ending.si_status : 128 + ending.si_status;
  }

  bool has_printed_too_much() const { return output_.size() + errors_.size() > kMostScriptOutput; }
  std::string take_output() { return std::move(output_); }
  const std::string& errors() const { return errors_; }

 private:
  void read_all(Descriptor& pipe, std::string& text) const {
    while (!has_printed_too_much()) {
      const std::string more = pipe.read_some();
      if (more.empty()) return;
      text += more;
    }
  }

  pid_t pid_;
  Descriptor output_pipe_, error_pipe_;
  std::string output_, errors_;
};

Discovery::Discovery(std::string script, std::optional<int> slots_per_host, Duration time_limit,
                     Duration pause)
    : script_(std::move(script)),
      slots_per_host_(slots_per_host),
      time_limit_(time_limit),
      pause_(pause) {}

Discovery::~Discovery() = default;

void Discovery::watch(Poller& poller) const {
  if (run_) run_->watch(poller);
}

bool Discovery::advance(Clock::time_point now) {
  if (!run_) {
    if (runs_ > 0 && now < deadline_) return false;
    ++runs_;
    try {
      run_ = std::make_unique<Run>(script_);
      deadline_ = now + time_limit_;
    } catch (const Failure& failure) {
      report(Problem::Fails, concat("could not be started: ", failure.what()), now);
      deadline_ = now + pause_;
    }
    return false;
  }
  const std::optional<int> code = run_->advance();
  if (!code && !run_->has_printed_too_much() && now < deadline_) return false;

  const std::unique_ptr<Run> run = std::move(run_);
  deadline_ = now + pause_;
  if (run->has_printed_too_much()) {
    report(Problem::TooMuch, "printed more than 1 MiB, and was killed", now);
    return false;
  }
  if (code) return take_result(*run, *code, now);
  report(Problem::Hangs,
         concat("did not end within ", in_seconds(time_limit_),
                " (--start-timeout), and was killed", last_line(run->errors())),
         now);
  return false;
}

bool Discovery::take_result(Run& run, int code, Clock::time_point now) {
  if (code != 0) {
    const std::string what = concat("exited with code ", code, last_line(run.errors()));
    if (runs_ == 1 && (code == 126 || code == 127)) {
      throw Failure(kUsage,
                    concat("cannot run the discovery script ", quote(script_), ": it ", what,
                           ". Check its path, its permissions and its #! line, also for a CRLF."));
    }
    report(Problem::Fails, what, now);
    return false;
  }
  std::vector<Host> hosts;
  try {
    hosts = parse_discovered_hosts(run.take_output(), slots_per_host_);
  } catch (const Failure& failure) {
    report(Problem::Nonsense, concat("printed no list of hosts: ", failure.what()), now);
    return false;
  }
  // A failed query in a pipeline looks like this, and so does a file that is being rewritten. To
  // believe it would send all workers away, and the state with them.
  if (hosts.empty()) {
    report(Problem::NoHost, "printed no host" + last_line(run.errors()), now);
    return false;
  }
  if (!reported_.empty()) {
    messages_.push_back(concat("the discovery script works again, and names ",
                               counted(std::ssize(hosts), "host"), '.'));
  }
  reported_.clear();
  return std::exchange(hosts_, hosts) != hosts;
}

void Discovery::report(Problem problem, const std::string& what, Clock::time_point now) {
  // A script that fails every other time would otherwise fill the log.
  constexpr std::size_t kMostRelapsesInAMinute = 3;
  if (reported_.empty()) {
    std::erase_if(relapses_,
                  [&](Clock::time_point time) { return now - time > std::chrono::minutes(1); });
    if (relapses_.size() == kMostRelapsesInAMinute) return;
    relapses_.push_back(now);
  }
  if (!reported_.insert(problem).second) return;
  messages_.push_back(
      concat("the discovery script ", what, ". ",
             hosts_.empty() ? "No host is known yet." : "The hosts stay as they are."));
}

StringList Discovery::take_messages() {
  return std::exchange(messages_, {});
}

}  // namespace halay::launcher
