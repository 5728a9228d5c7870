#include "launcher/supervise/supervisor.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>

#include "launcher/base/environment.h"
#include "launcher/base/failure.h"
#include "launcher/base/signal_queue.h"
#include "launcher/hosts/network.h"
#include "launcher/placement/binding.h"
#include "launcher/supervise/rank_process.h"
#include "launcher/supervise/rank_streams.h"
#include "launcher/supervise/runtime_socket.h"
#include "launcher/supervise/supervisor_config.h"
#include "launcher/supervise/timeline_observer.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/supervisor_link.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// After another's failure, a rank that has not called init() hears of it from nobody. It has no
// training to save, so it gets only this long before its SIGTERM.
constexpr Duration kTimeWithoutInit = 5s;

// How long a program's children, such as a tee, may hold its output open after its end.
constexpr Duration kOutputAfterSuccess = 5s, kOutputAfterFailure = 1s;

sigset_t all_signals() {
  sigset_t signals;
  sigfillset(&signals);
  return signals;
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

class Supervisor {
 public:
  explicit Supervisor(SupervisorConfig config)
      : config_(std::move(config)),
        uplink_(config_.ticket, rank_, std::max<Duration>(config_.start_timeout, 5s)) {}

  int run(const Command& command, bool bind) {
    int code = 0;
    try {
      start(command, bind);
    } catch (const std::exception& error) {
      code = code_of(error);
      uplink_.send({"problem", std::to_string(code), error.what()});
    }
    if (process_) {
      const int status = wait_for_end();
      uplink_.send({"ended", std::to_string(status), was_told_ ? "1" : "0"});
      send_last_output(status == 0 && !was_told_);
      code = exit_code(status);
    }
    streams_.reset();
    uplink_.send(StringList{"done"});
    while (is_heard() && !is_dismissed_) step();
    if (cut_off_) end_daemon();
    return code;
  }

 private:
  void start(const Command& command, bool bind) {
    if (config_.version != HALAY_VERSION) {
      throw Failure(EXIT_FAILURE,
                    concat("that host has Halay ", HALAY_VERSION, ", and this host has ",
                           config_.version, ". Install one version everywhere."));
    }
    unsetenv(SupervisorConfig::kVariable);
    set_variables(config_.variables, /*overwrite=*/true);
    set_variables(config_.defaults, /*overwrite=*/false);
    if (chdir(config_.folder.c_str()) != 0 && detect_job().value_or(Job{}).local_rank == 0) {
      uplink_.send(
          {"note", concat("its host has no folder ", quote(config_.folder), " (", system_reason(),
                          "), so the ranks there start in the home folder.")});
    }
    use_network(config_.network);
    find_program(command.front());
    const Binding binding = bind_rank(bind);
    if (!binding.warning.empty()) uplink_.send({"note", binding.warning});

    using enum RankStreams::Input;
    runtime_.emplace(kSupervisorSocket, getpid());
    streams_.emplace(uplink_, config_.window,
                     !config_.sends_input ? Inherited
                     : rank_ == 0         ? FromHalayrun
                                          : None);
    uplink_.send({"started", machine_name(), binding.description});
    process_.emplace(command, [&] {
      streams_->attach();
      restore_limit();
    });
    streams_->close_childs_ends();
  }

  // A rank on another host keeps the limit that it has got there.
  void restore_limit() const {
    rlimit limit{};
    if (!uplink_.is_local() || getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur, config_.open_files);
    setrlimit(RLIMIT_NOFILE, &limit);
  }

  // The spawner's daemon would wait for the lost host for good. Its other ranks get their time
  // first.
  void end_daemon() {
    while (Clock::now() - *cut_off_ < config_.grace_period + 1s && getppid() == daemon_) step();
    if (getppid() == daemon_) kill(daemon_, SIGKILL);
  }

  bool is_heard() const { return uplink_.is_open() && !cut_off_; }

  // Waits briefly, and handles all that has happened. Returns the bytes of output.
  std::size_t step(Duration limit = 100ms) {
    Poller poller;
    uplink_.watch(poller);
    poller.watch(signals_.file());
    if (runtime_) runtime_->watch(poller);
    if (streams_) streams_->watch(poller);
    poller.wait(std::min(limit, config_.liveness.heartbeat()));

    // The end comes first. An order that has waited beside it was not its cause.
    if (process_) status_ = process_->poll();
    if (runtime_) {
      for (const StringList& notice : runtime_->receive()) take_notice(notice);
    }
    for (const Message& message : uplink_.receive()) take_order(message);
    while (const auto signal = signals_.next()) take_signal(*signal);
    keep_time();
    if (!streams_) return 0;
    if (cut_off_) streams_->discard_output();
    return streams_->relay();
  }

  void take_notice(const StringList& notice) {
    has_called_init_ = true;
    if (notice[0] == "traced") traced_ = notice[1];
    for (const char* kind : {"init", "ready", "unready", "error", "timeline", "traced", "broken",
                             "finalize", "finalized"}) {
      if (notice[0] == kind) uplink_.send(notice);
    }
  }

  void take_order(const Message& message) {
    if (message.kind == Message::Kind::In && streams_) streams_->add_input(message.bytes);
    const StringList words = message.words();
    const int number = whole_number(words[1]).value_or(0);
    if (words[0] == "credit" && streams_) streams_->add_credit(number);
    if (!process_) return;
    if (words[0] == "stop") {
      was_told_ |= !status_;
      process_->ask_to_end(number, runtime_->process());
    } else if (words[0] == "failure") {
      take_failure(words[1]);
    } else if (words[0] == "kill") {
      was_told_ |= !status_;
      process_->kill_all();
    } else if (words[0] == "blame") {
      add_failure_to_timeline(traced_, words[2], number);
    } else if (words[0] == "signal") {
      process_->signal_group(number);
    }
  }

  // A rank without a handler must live to get the error from its next op.
  void take_failure(const std::string& text) {
    if (status_ || failed_at_) return;
    failed_at_ = Clock::now();
    was_told_ = true;
    runtime_->tell_of_failure(text);
    if (process_->handles(SIGTERM, runtime_->process()))
      process_->ask_to_end(SIGTERM, runtime_->process());
  }

  // Whoever signals a supervisor means its rank.
  void take_signal(const signalfd_siginfo& info) {
    const auto signal = static_cast<int>(info.ssi_signo);
    const auto sender = static_cast<pid_t>(info.ssi_pid);
    const bool ends = signal == SIGTERM || signal == SIGINT || signal == SIGHUP;
    if (ends && sender == daemon_) {
      uplink_.send(StringList{"dismissed"});
      is_dismissed_ = true;
      was_told_ |= !status_;
    }
    if (!process_ || signal == SIGCHLD || signal == SIGPIPE) return;
    if (ends) {
      process_->ask_to_end(signal, runtime_->process());
    } else {
      process_->signal_group(signal);
    }
  }

  void keep_time() {
    const Clock::time_point now = Clock::now();
    if (now - last_beat_ >= config_.liveness.heartbeat()) {
      last_beat_ = now;
      const bool is_stopped = process_ && process_->is_stopped(runtime_->process());
      uplink_.send({"alive", is_stopped ? "1" : "0"});
    }
    if (!cut_off_ && uplink_.is_cut_off(config_.liveness)) {
      cut_off_ = now;
      if (process_) {
        take_failure(concat(machine_name(), " has been cut off from halayrun's host for ",
                            in_seconds(config_.liveness.limit), '.'));
      }
    }
    if (!process_) return;
    if (failed_at_ && now - *failed_at_ >= kTimeWithoutInit && !has_called_init_) {
      process_->ask_to_end(SIGTERM, 0);
    }
    const bool is_overdue = cut_off_ ? now - *cut_off_ >= config_.grace_period : !uplink_.is_open();
    if (is_overdue && !has_finished_) process_->kill_all();
  }

  // A script may end at once on a signal, while the program that it has started is still saving.
  int wait_for_end() {
    while (!status_ || process_->is_ending()) step();
    return *status_;
  }

  // Time in which halayrun takes no output does not count, so a slow reader loses none.
  void send_last_output(bool has_succeeded) {
    const auto is_worth_it = [&] { return streams_->is_open() && is_heard(); };
    Duration left = has_succeeded ? kOutputAfterSuccess : kOutputAfterFailure;
    while (is_worth_it() && left > 0s) {
      const bool counts = !streams_->is_held_back();
      const Clock::time_point before = Clock::now();
      step();
      if (counts) left -= Clock::now() - before;
    }
    if (!has_succeeded) process_->kill_all();
    // What has been written by now. No pipe holds more than a MiB.
    for (std::size_t bytes = 0; is_worth_it() && bytes < (std::size_t{2} << 20);) {
      const bool is_held_back = streams_->is_held_back();
      const std::size_t more = step(is_held_back ? 100ms : 0ms);
      if (more == 0 && !is_held_back) break;
      bytes += more;
    }
    if (has_succeeded && is_worth_it()) {
      uplink_.send(
          {"note",
           concat("a process that it has started still runs ", in_seconds(kOutputAfterSuccess),
                  " after its end. Further output of that process is not shown.")});
    }
    has_finished_ = true;
    if (has_succeeded) process_->release();
  }

  const SupervisorConfig config_;
  const int rank_ = launched_rank().value_or(0);
  const pid_t daemon_ = getppid();
  Uplink uplink_;
  SignalQueue signals_{all_signals()};
  std::optional<RuntimeSocket> runtime_;
  std::optional<RankStreams> streams_;
  std::optional<RankProcess> process_;

  std::optional<int> status_;
  std::string traced_;
  bool has_called_init_ = false;
  bool was_told_ = false;  // To end, or that the job has failed, while the program still ran.
  bool is_dismissed_ = false;
  bool has_finished_ = false;
  std::optional<Clock::time_point> failed_at_, cut_off_;
  Clock::time_point last_beat_ = Clock::now();
};

}  // namespace

int supervise_rank(const StringList& arguments) {
  const bool bind = arguments.at(0) != "--no-bind";
  Command command(arguments.begin() + (bind ? 0 : 1), arguments.end());
  std::ranges::transform(command, command.begin(), decode);
  // Nobody listens if the command of a dry run was run by hand.
  if (!any_is_set({SupervisorConfig::kVariable}))
    wrap_rank(std::move(command), bind, /*verbose=*/false);
  return Supervisor(SupervisorConfig::read(variable(SupervisorConfig::kVariable)))
      .run(command, bind);
}

}  // namespace halay::launcher
