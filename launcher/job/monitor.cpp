#include "launcher/job/monitor.h"

#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <string_view>
#include <utility>

#include "launcher/base/process.h"
#include "launcher/hosts/ssh.h"
#include "launcher/supervise/timeline_observer.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

constexpr const char* kHostIsDown = "a host is down, or its processes were killed: ";

// A process that dumps its core is gone long before its end is known, so it may have been told.
bool is_crash(int status) {
  return WIFSIGNALED(status) &&
         std::ranges::count(std::array{SIGSEGV, SIGBUS, SIGFPE, SIGILL}, WTERMSIG(status)) > 0;
}

}  // namespace

Monitor::Monitor(const StringList& host_of_rank, Limits limits, bool verbose, bool moves_ranks,
                 bool has_mpi)
    : waits_(limits, has_mpi), verbose_(verbose), moves_ranks_(moves_ranks), has_mpi_(has_mpi) {
  for (const std::string& host : host_of_rank) ranks_.push_back({host});
}

void Monitor::enter(RankState& rank, Stage stage) const {
  rank.stage = stage;
  rank.stage_since = now_;
}

void Monitor::take(int rank, StringList report, Duration now) {
  now_ = now;
  report.resize(3);
  RankState& state = ranks_[rank];
  const std::string& kind = report[0];
  state.is_connected = kind != "gone";
  (kind == "knock" ? state.last_knock : state.last_heard) = now;
  if (kind == "started") {
    enter(state, Stage::Started);
    state.machine = report[1];
    if (moves_ranks_ || state.host == "localhost") state.host = state.machine;
    if (verbose_) say(name(rank) + ": " + report[2]);
  } else if (kind == "problem") {
    state.has_ended = true;
    blame(failure_,
          {whole_number(report[1]).value_or(1), name(rank) + " cannot start: " + report[2]});
  } else if (kind == "note") {
    say(name(rank) + ": " + report[1]);
  } else if (kind == "alive") {
    if (report[1] != "1") state.stopped_since.reset();
    if (report[1] == "1" && !state.stopped_since) state.stopped_since = now;
  } else if (kind == "dismissed") {
    state.is_dismissed = true;
  } else if (kind == "vanished" && ranks_.size() > 1) {
    const std::string how =
        concat("the process that called init() has ended without shutting down",
               has_mpi_ ? " and finalizing MPI" : "", ", while its script went on.");
    note_trouble(concat("on ", name(rank), ", ", how));
    if (report[1] != "1")
      blame(state.is_broken ? secondary_failure_ : failure_,
            {EXIT_FAILURE, name(rank) + " failed first: " + how});
  } else if (kind == "ended") {
    take_ending(rank, whole_number(report[1]).value_or(0), report[2] == "1");
  } else if (kind == "done") {
    state.is_done = true;
  } else if (kind == "gone") {
    if (!std::exchange(state.is_done, true)) take_loss_of_supervisor(rank);
  } else {
    take_notice(state, report);
  }
}

void Monitor::take_notice(RankState& rank, const StringList& notice) {
  const std::string& kind = notice[0];
  if (kind == "init") {
    enter(rank, Stage::InInit);
    ++rank.inits;
    rank.init_error.clear();
    has_called_init_ = true;
  } else if (kind == "ready") {
    enter(rank, Stage::Ready);
    rank.init_error.clear();
    has_called_init_ = true;
  } else if (kind == "unready") {
    enter(rank, Stage::Started);
  } else if (kind == "finalize" || kind == "finalized") {
    enter(rank, kind == "finalize" ? Stage::InFinalize : Stage::Finalized);
  } else if (kind == "traced") {
    rank.traced = notice[1];
  } else if (kind == "error") {
    rank.init_error = notice[1].substr(0, notice[1].find('\n'));
  }
  rank.is_broken |= kind == "broken";
  has_timeline_ |= kind == "timeline";
}

void Monitor::take_ending(int rank, int status, bool was_told) {
  RankState& state = ranks_[rank];
  state.has_ended = true;
  state.left_cleanly =
      status == 0 && (state.stage == Stage::Started || state.stage == Stage::Finalized);
  if (state.left_cleanly) {
    state.stage_since = now_;  // It may have shut down long before.
    return;
  }

  std::string how = describe_ending(status);
  if (!state.init_error.empty()) {
    how += ", after init() had failed: " + state.init_error;
  } else if (status == 0) {
    how += concat(", but without shutting down", has_mpi_ ? " and finalizing MPI" : "",
                  ", as after _exit() or an error that it has caught");
  }
  if (!how.ends_with('.')) how += '.';
  note_trouble(name(rank) + ' ' + how);
  const Failure failure(status == 0 ? EXIT_FAILURE : exit_code(status),
                        concat(name(rank), ranks_.size() > 1 ? " failed first: it " : " ", how));
  const int signal = exit_code(status) - 128;
  if (status != 0 && signal != SIGTERM && signal != SIGINT && signal != SIGHUP && !bad_ending_)
    bad_ending_ = name(rank) + ' ' + how;
  // A write to a dead peer's socket can raise SIGPIPE.
  // Open MPI 4 exits with 255 if data was still queued for that socket.
  const bool spans_hosts =
      std::ranges::any_of(ranks_, [&](const RankState& other) { return other.host != state.host; });
  const bool is_secondary = state.is_broken || exit_code(status) == 128 + SIGPIPE ||
                            (exit_code(status) == 255 && spans_hosts && has_mpi_);
  if (!is_secondary && (!was_told || is_crash(status))) {
    if (!failure_) blamed_rank_ = rank;
    blame(failure_, failure);
  } else if (!was_told) {
    blame(secondary_failure_, failure);
  }
}

void Monitor::take_loss_of_supervisor(int rank) {
  ranks_[rank].is_lost = true;
  note_trouble(name(rank) + " was killed together with its supervisor.");
  if (ranks_[rank].is_dismissed) return;
  blame(killed_supervisor_,
        {128 + SIGKILL, name(rank) + " failed first: its supervisor was killed."});
}

// Supervisors that run do not need it. If they are lost too, the verdict names their host.
void Monitor::take_loss_of_daemon(const std::vector<int>& ranks) {
  for (const int rank : ranks) ranks_[rank].daemon = RankState::Daemon::Lost;
  const std::string missing = name_ranks(ranks_, [](const RankState& rank) {
    return rank.daemon == RankState::Daemon::Lost && !rank.has_ever_connected();
  });
  if (!missing.empty() && !trouble_)
    blame(failure_, {EXIT_FAILURE, missing + " cannot start: halayrun has lost its daemon there."});
}

// One that has connected gives its own account.
void Monitor::take_exit_of_supervisor(int rank, int code) {
  ranks_[rank].daemon = RankState::Daemon::HasReported;
  if (ranks_[rank].has_ever_connected() || trouble_) return;
  blame(failure_,
        {std::max(code, 1),
         concat(name(rank), " cannot start: its supervisor has ended with code ", code, '.')});
}

void Monitor::note_trouble(const std::string& text) {
  if (!trouble_) trouble_ = text;
}

void Monitor::blame(std::optional<Failure>& slot, Failure failure) {
  note_trouble(failure.what());
  if (!slot) slot = std::move(failure);
}

void Monitor::take(const SpawnerMessage& message) {
  const auto is_of_a_rank = [&](const std::optional<SpawnerMessage::End>& end) {
    return end && end->rank < std::ssize(ranks_);
  };
  // Once the supervisors leave, it repeats what they have reported.
  const bool is_echo =
      trouble_ && std::ranges::all_of(ranks_, &RankState::is_done) && message.lost_host.empty();
  if (verbose_ || !(message.is_redundant || is_echo)) messages_ += message.text;
  if (lost_host_.empty()) lost_host_ = message.lost_host;
  lacks_daemon_ |= message.lacks_daemon;
  if (!lost_host_.empty() || lacks_daemon_) note_trouble(explain_lost_host().what());
  if (!message.without_daemon.empty()) take_loss_of_daemon(message.without_daemon);
  if (is_of_a_rank(message.exited))
    take_exit_of_supervisor(message.exited->rank, message.exited->code);
  if (is_of_a_rank(message.aborted)) {
    const auto [rank, code] = *message.aborted;
    // This message explains the rank's end, even if the report of that end has come first.
    if (blamed_rank_ == rank) failure_.reset();
    blame(failure_, {code % 256 == 0 ? EXIT_FAILURE : code % 256,
                     name(rank) + " failed first: it called MPI_Abort."});
  }
  if (is_of_a_rank(message.unstarted)) {
    const auto [rank, code] = *message.unstarted;
    blame(failure_,
          {code, concat(name(rank), " cannot start: mpirun cannot run halayrun there. ",
                        code == EXIT_FAILURE ? "Its reason is above."
                                             : "Each host needs Halay at the same path.")});
  }
}

void Monitor::take_spawners_end(int status) {
  if (spawners_status_ || !has_mpi_) return;
  spawners_status_ = status;
  const auto is_unfinished = [](const RankState& rank) { return !rank.is_done; };
  if (status == 0 && std::ranges::none_of(ranks_, is_unfinished)) return;
  if (WIFSIGNALED(status) && !trouble_)
    blame(failure_, {exit_code(status), "mpirun itself " + describe_ending(status) + '.'});
  note_trouble("mpirun has ended the job.");
}

void Monitor::tick(Duration now) {
  now_ = now;
  if (const auto lost = waits_.find_lost_hosts(ranks_, now)) {
    if (failure_) say(lost->text);
    blame(failure_ ? failure_ : given_up_, {EXIT_FAILURE, lost->text});
  }
  if (trouble_) return;
  const std::optional<Waits::Finding> finding = waits_.look(ranks_, now);
  if (!finding) return;
  if (finding->gives_up) {
    blame(given_up_, {EXIT_FAILURE, finding->text});
  } else {
    say(finding->text);
  }
}

std::optional<StringList> Monitor::blame_for_timeline() const {
  if (!blamed_rank_ || ranks_[*blamed_rank_].traced.empty()) return std::nullopt;
  return StringList{"blame", std::to_string(failure_->code), ranks_[*blamed_rank_].traced};
}

bool Monitor::has_failed_in_start() const {
  return WIFSIGNALED(spawners_status_.value_or(0)) ||
         std::ranges::any_of(ranks_, [](const RankState& rank) {
           return rank.stage == Stage::NotStarted || rank.stage == Stage::InInit;
         });
}

std::optional<std::string> Monitor::explain_timeline(const std::string& path) const {
  if (has_timeline_) return std::nullopt;
  const bool has_failed = std::ranges::any_of(ranks_, [](const RankState& rank) {
    return rank.stage == Stage::InInit || !rank.init_error.empty();
  });
  return explain_missing_timeline(path, has_called_init_, has_failed);
}

bool Monitor::blames_a_rank() const {
  const std::optional<Failure> found = verdict();
  return blamed_rank_ && failure_ && found && std::string_view(found->what()) == failure_->what();
}

std::optional<Failure> Monitor::verdict() const {
  if (given_up_) return given_up_;
  // A lost host is the cause of whatever the ranks have reported.
  if (!lost_host_.empty() || lacks_daemon_) return explain_lost_host();
  // A daemon that lives reports the end of each supervisor.
  const std::string lost = name_ranks(ranks_, [](const RankState& rank) {
    return rank.is_lost && rank.daemon != RankState::Daemon::HasReported;
  });
  if (!has_mpi_ && killed_supervisor_ && !lost.empty())
    return Failure(EXIT_FAILURE, concat(kHostIsDown, "halayrun has lost ", lost, '.'));
  for (const auto* cause : {&failure_, &killed_supervisor_, &secondary_failure_}) {
    if (*cause) return *cause;
  }
  if (!trouble_) return std::nullopt;
  const int code = exit_code(spawners_status_.value_or(0));
  if (has_called_init_ && std::ranges::any_of(ranks_, &RankState::has_skipped_init))
    return Failure(std::max(code, 1), explain_skipped_init(ranks_));
  return Failure(std::max(code, 1), concat("mpirun has ended the job with code ", code, '.'));
}

// The spawner calls a host by the name that it was given, or by the host's own.
Failure Monitor::explain_lost_host() const {
  const std::string wanted = lower_case(lost_host_);
  std::string who = name_ranks(ranks_, [&](const RankState& rank) {
    return lower_case(name_for_mpirun(rank.host)) == wanted ||
           (lower_case(rank.machine) + '.').starts_with(wanted + '.');
  });
  if (who.empty()) who = lost_host_;
  const bool has_begun = std::ranges::any_of(
      ranks_, [](const RankState& rank) { return rank.stage != Stage::NotStarted; });
  if (has_begun && !lost_host_.empty()) {
    return {EXIT_FAILURE, concat(kHostIsDown, "mpirun has lost ", who, '.')};
  }
  return {
      EXIT_FAILURE,
      concat("mpirun cannot start its daemon ",
             lost_host_.empty() ? "on one of the hosts" : "for " + who,
             ". Each host needs the same Open MPI at the same path. With --gloo, none needs MPI.")};
}

}  // namespace halay::launcher
