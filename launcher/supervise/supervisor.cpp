#include "launcher/supervise/supervisor.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <optional>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/base/signal_queue.h"
#include "launcher/placement/binding.h"
#include "launcher/supervise/peer_probe.h"
#include "launcher/supervise/rank_process.h"
#include "launcher/supervise/rank_setup.h"
#include "launcher/supervise/rank_streams.h"
#include "launcher/supervise/runtime_watch.h"
#include "launcher/supervise/supervisor_config.h"
#include "launcher/supervise/timeline_observer.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "runtime/elastic/protocol.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// After another's failure, a rank that has not called init() hears of it from nobody. It has no
// training to save, so it gets only this long before its SIGTERM.
constexpr Duration kTimeWithoutInit = 5s;

// How long a program's children, such as a tee, may hold its output open after it has succeeded.
constexpr Duration kOutputAfterSuccess = 5s;

// How long a scheduler takes to signal every process of a job.
constexpr Duration kSweep = 100ms;

sigset_t all_signals() {
  sigset_t signals;
  sigfillset(&signals);
  return signals;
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
    if (cut_off_ && !is_in_direct_job()) end_daemon();
    return code;
  }

 private:
  void start(const Command& command, bool bind) {
    const std::string placement = set_up_rank(config_, command, bind, uplink_);
    if (worker_ && !config_.ticket.port.empty())
      uplink_.send(probe_.emplace(config_.liveness).describe_address());
    using enum RankStreams::Input;
    runtime_.emplace(uplink_);
    RankStreams::Input input = rank_ == 0 ? FromHalayrun : None;
    if (!config_.sends_input) input = Inherited;
    if (config_.has_caller) input = FromCaller;
    streams_.emplace(uplink_, config_.window, input);
    uplink_.send({"started", machine_name(), placement});
    process_.emplace(command, streams_->childs_input(), [&] {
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

  // MPI's daemon would wait for the lost host for good. Its other ranks get their time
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
    if (probe_) probe_->watch(poller);
    poller.wait(std::min(limit, config_.liveness.heartbeat()));

    // The end comes first. An order that has waited beside it was not its cause.
    if (process_) status_ = process_->poll();
    if (runtime_) runtime_->advance();
    if (probe_) probe_->advance(poller, Clock::now());
    for (const Message& message : uplink_.receive()) take_order(message);
    if (const auto report = probe_ ? probe_->take_report(Clock::now()) : std::nullopt)
      uplink_.send(*report);
    while (const auto signal = signals_.next()) take_signal(*signal);
    keep_time();
    if (!streams_) return 0;
    if (cut_off_) streams_->discard_output();
    return streams_->relay();
  }

  void take_order(const Message& message) {
    if (message.kind == Message::Kind::In && streams_) streams_->add_input(message.bytes);
    if (message.kind == Message::Kind::Value && runtime_) runtime_->take_value(message.bytes);
    if (message.kind == Message::Kind::Timeline && runtime_)
      runtime_->take_timeline_state(message.bytes);
    const StringList words = message.words();
    const int number = whole_number(words[1]).value_or(0);
    if (words[0] == "credit" && streams_) streams_->add_credit(number);
    if (words[0] == "probe" && probe_) probe_->take_order(words, Clock::now());
    if (!process_) return;
    if (words[0] == "stop") {
      was_told_ |= !status_;
      end_by(number);
    } else if (words[0] == "failure") {
      take_failure(words[1]);
    } else if (words[0] == "kill") {
      was_told_ |= !status_;
      if (status_ && !has_finished_ && runtime_->process() == 0 && !process_->is_gone())
        uplink_.send({"note", "killing the processes that it has left behind."});
      kill_rank();
    } else if (words[0] == "blame") {
      add_failure_to_timeline(runtime_->traced(), words[2], number);
    } else if (words[0] == "signal") {
      process_->pass_on(number, runtime_->process());
    }
  }

  // A rank without a handler must live to get the error from its next op.
  void take_failure(const std::string& text) {
    if (failed_at_ || (status_ && runtime_->process() == 0)) return;
    failed_at_ = Clock::now();
    was_told_ |= !runtime_->has_aborted();  // Otherwise it may be the cause itself.
    process_->note_bystanders();
    runtime_->tell_of_failure(text);
    if (process_->handles(SIGTERM, runtime_->process())) stop(SIGTERM);
  }

  void kill_rank() {
    if (!killed_at_) killed_at_ = Clock::now();
    process_->kill_all();
  }

  // What is left by then is stuck in the kernel, or belongs to another user.
  bool is_past_killing() const { return killed_at_ && Clock::now() - *killed_at_ > 2s; }

  void stop(int signal) {
    if (stop_signal_ != 0) return;
    stop_signal_ = signal;
    stopped_at_ = Clock::now();
    if (signal != SIGTERM || is_dismissed_) process_->ask_to_end(signal, runtime_->process());
  }

  void end_by(int signal) {
    if (fatal_signal_ == 0) fatal_signal_ = signal;
    stop(signal);
  }

  // An elastic runtime takes SIGTERM for a wish to leave at the next commit. When the job ends, the
  // program instead meets the fate that it would meet in a fixed job.
  void override_leaving(Clock::time_point now) {
    if (fatal_signal_ == 0 || has_overridden_ || !runtime_->has_caught_sigterm()) return;
    const pid_t pid = runtime_->process();
    if (pid == 0) return;
    if (fatal_signal_ == SIGTERM || !process_->handles(fatal_signal_, pid)) {
      sigqueue(pid, SIGTERM, {.sival_int = elastic::kSigtermEnds});
    } else {
      // Inside the runtime's handler, the signal would not interrupt the call that waits below it.
      if (has_signal(pid, "SigBlk", SIGTERM) && now - stopped_at_ < 1s) return;
      kill(pid, fatal_signal_);
    }
    has_overridden_ = true;
  }

  // A second SIGTERM could interrupt the save. If this process and its daemon have both got one,
  // every process has, and the rank gets another only after half of its time.
  void deliver_sigterm(Clock::time_point now) {
    if (stop_signal_ != SIGTERM || now - stopped_at_ < kSweep) return;
    const bool has_it = got_sigterm_ && has_signal(daemon_, "ShdPnd", SIGTERM);
    if (has_it && now - stopped_at_ < config_.grace_period / 2) return;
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
    got_sigterm_ |= signal == SIGTERM;
    if (worker_ && signal == SIGTERM) {
      uplink_.send(StringList{"leaving"});
    } else if (ends) {
      end_by(signal);
    } else {
      process_->pass_on(signal, runtime_->process());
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
    // The ranks of an elastic job hold hours of work, and get the time to save it.
    if (worker_ && !cut_off_ && !uplink_.is_open() && !status_) {
      cut_off_ = now;
      take_failure("halayrun has been lost.");
    }
    deliver_sigterm(now);
    override_leaving(now);
    if (!status_ && runtime_->has_vanished(now)) uplink_.send({"vanished", was_told_ ? "1" : "0"});
    if (process_->wants_terminal() && !std::exchange(has_named_terminal_, true)) {
      uplink_.send({"note",
                    "it has stopped to wait for /dev/tty, which no rank can read. Rank 0 can read "
                    "the standard input."});
    }
    if (failed_at_ && now - *failed_at_ >= kTimeWithoutInit && !runtime_->has_called_init())
      stop(SIGTERM);
    const bool is_overdue = cut_off_ ? now - *cut_off_ >= config_.grace_period : !uplink_.is_open();
    if (is_overdue && !has_finished_) kill_rank();
  }

  // A script may end while the program that it has started is still saving.
  int wait_for_end() {
    while (!status_ || (runtime_->process() != 0 && !is_past_killing())) step();
    return *status_;
  }

  // After a success, time in which halayrun takes no output does not count, so a slow reader loses
  // none. Otherwise the job is ending, and what is left, such as an upload, gets the grace period.
  void send_last_output(bool has_succeeded) {
    const auto is_worth_it = [&] { return streams_->is_open() && is_heard(); };
    if (!has_succeeded) {
      process_->end_bystanders();
      while (!process_->is_gone() && !is_past_killing()) step();
    }
    for (Duration left = kOutputAfterSuccess; has_succeeded && is_worth_it() && left > 0s;) {
      const bool counts = !streams_->is_held_back();
      const Clock::time_point before = Clock::now();
      step();
      if (counts) left -= Clock::now() - before;
    }
    // What has been written by now. No pipe holds more than a MiB.
    for (std::size_t bytes = 0; is_worth_it() && bytes < (std::size_t{2} << 20);) {
      const bool is_held_back = streams_->is_held_back();
      const std::size_t more = step(is_held_back ? 100ms : 0ms);
      if (more == 0 && !is_held_back) break;
      bytes += more;
    }
    if (has_succeeded && is_worth_it()) divert_late_output();
    has_finished_ = true;
    if (has_succeeded) process_->release();
  }

  // The job cannot wait for what may be a server, and a closed pipe would end it at its next write.
  void divert_late_output() {
    std::string text =
        concat("a process that it has started still runs ", in_seconds(kOutputAfterSuccess),
               " after its end. Further output of that process ");
    try {
      text += concat("goes to ", quote(streams_->divert_to_file()), '.');
    } catch (const std::exception& error) {
      text += concat("is not kept: ", error.what());
    }
    uplink_.send({"note", text});
  }

  const SupervisorConfig config_;
  const std::optional<int> worker_ = number_in(elastic::kWorkerVariable);  // In an elastic job.
  const int rank_ = worker_.value_or(launched_rank().value_or(0));
  const pid_t daemon_ = getppid();
  Uplink uplink_;
  SignalQueue signals_{all_signals()};
  std::optional<PeerProbe> probe_;  // In an elastic job that may have several hosts.
  std::optional<RuntimeWatch> runtime_;
  std::optional<RankStreams> streams_;
  std::optional<RankProcess> process_;

  std::optional<int> status_;
  bool was_told_ = false;  // To end, or that the job has failed, while the program still ran.
  bool is_dismissed_ = false, got_sigterm_ = false, has_named_terminal_ = false;
  int stop_signal_ = 0;
  int fatal_signal_ = 0;  // Unlike that one, it is never only the news of a failure.
  bool has_overridden_ = false;
  Clock::time_point stopped_at_;
  bool has_finished_ = false;
  std::optional<Clock::time_point> failed_at_, cut_off_, killed_at_;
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
