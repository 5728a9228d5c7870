#include "launcher/supervise/monitor.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>

#include "launcher/base/process.h"
#include "launcher/hosts/ssh.h"
#include "launcher/supervise/abort_delay.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// How long after a rank's abort the message about its lost connection may come. A later message is
// about the connections that the aborted rank has closed itself.
constexpr Duration kHangUpLag = Duration(kAbortDelay) / 2;

// How far one rank's reports may trail another's.
constexpr Duration kReportLag = 5s;

// How long mpirun gets to end the other ranks after one was killed with its supervisor.
constexpr Duration kTimeToEndJob = 3s;

std::string describe_ending(int status) {
  if (WIFEXITED(status)) return concat("exited with code ", WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  return concat("was ended by signal ", signal, " (", strsignal(signal), ')',
                signal == SIGKILL ? ", which is also what a lack of memory causes" : "");
}

bool reached(Duration age, Duration limit) {
  return limit.count() > 0 && age >= limit;
}

}  // namespace

Monitor::Monitor(const StringList& host_of_rank, Limits limits, bool verbose, bool moves_ranks)
    : moves_ranks_(moves_ranks), limits_(limits), verbose_(verbose) {
  for (const std::string& host : host_of_rank) ranks_.push_back({host});
}

void Monitor::take(const Chunk& chunk, Duration now) {
  now_ = now;
  if (chunk.rank == Chunk::kMpirun) {
    last_text_ = now;
    take_mpirun_messages(parser_.take(chunk.bytes));
  } else if (chunk.rank < std::ssize(ranks_)) {
    Rank& rank = ranks_[chunk.rank];
    rank.last_heard = now;
    if (chunk.stream != Stream::Reports) return;
    rank.unread += chunk.bytes;
    for (const std::string& line : take_lines(rank.unread)) take_report(chunk.rank, unpack(line));
  }
}

void Monitor::take_report(int rank, StringList report) {
  report.resize(3);
  Rank& state = ranks_[rank];
  const std::string& kind = report[0];
  if (kind == "started") {
    last_start_ = now_;
    state.stage = Stage::Started;
    state.machine = report[1];
    if (moves_ranks_ || state.host == "localhost") state.host = state.machine;
    if (verbose_) say(name(rank) + ": " + report[2]);
  } else if (kind == "problem") {
    state.has_ended = true;
    if (!failure_)
      failure_.emplace(whole_number(report[1]).value_or(1),
                       name(rank) + " cannot start: " + report[2]);
  } else if (kind == "note") {
    say(name(rank) + ": " + report[1]);
  } else if (kind == "init" && state.stage == Stage::Started) {
    state.stage = Stage::InInit;
    if (!first_init_) {
      first_init_ = now_;
      last_init_report_ = now_;
    }
  } else if (kind == "ready" || kind == "finalize") {
    state.stage = kind == "ready" ? Stage::Ready : Stage::Finalized;
  } else if (kind == "broken" || kind == "aborting") {
    state.is_broken = true;
    if (kind == "aborting" && !abort_ && !secondary_failure_) abort_ = {rank, now_};
  } else if (kind == "crashed") {
    if (!state.is_broken && !is_crashing())
      crash_ = {rank, now_, whole_number(report[1]).value_or(SIGABRT)};
  } else if (kind == "killed") {
    if (!kill_ && !state.has_ended) kill_ = {rank, now_, SIGKILL};
  } else if (kind == "stopped" || kind == "continued") {
    state.is_stopped = kind == "stopped";
  } else if (kind == "done") {
    state.is_done = true;
    // While a broken rank's supervisor lingers, the news of the cause can come.
    has_all_output_ |= (!state.left_cleanly && !state.is_broken) ||
                       left_without_shutdown_ == rank ||
                       std::ranges::all_of(ranks_, &Rank::is_done);
  } else if (kind == "ended") {
    take_ending(rank, whole_number(report[1]).value_or(0), report[2] == "1");
  }
}

void Monitor::take_ending(int rank, int status, bool ordered) {
  Rank& state = ranks_[rank];
  state.has_ended = true;
  if (ordered || failure_ || given_up_) return;
  // Open MPI does not guard its writes to a peer's socket.
  state.is_broken |= exit_code(status) == 128 + SIGPIPE;
  if (status == 0) {
    state.left_cleanly = true;
    if (state.stage != Stage::Ready) return;
    blame_crash_before(rank);
    if (!failure_ && !left_without_shutdown_) left_without_shutdown_ = rank;
  } else if (!state.is_broken) {
    blame(rank, explain_ending(rank, status));
  } else if (!secondary_failure_) {
    secondary_failure_ = explain_ending(rank, status);
  }
}

// A crash counts only for a while, since it may be that of a forked process, which the rank
// survives.
bool Monitor::is_crashing() const {
  return crash_ && now_ - crash_->since < 2 * kAbortDelay;
}

void Monitor::blame_crash_before(int rank) {
  if (!failure_ && crash_ && crash_->rank != rank && is_crashing())
    failure_ = explain_ending(crash_->rank, crash_->signal);
}

void Monitor::blame(int rank, Failure failure) {
  blame_crash_before(rank);
  if (failure_) return;
  failure_ = std::move(failure);
  blamed_rank_ = rank;
}

Failure Monitor::explain_ending(int rank, int status) const {
  return {exit_code(status), concat(name(rank), ranks_.size() > 1 ? " failed first: it " : " ",
                                    describe_ending(status), '.')};
}

void Monitor::take_mpirun_messages(const std::vector<MpirunMessage>& messages) {
  const auto is_of_a_rank = [&](const std::optional<MpirunMessage::End>& end) {
    return end && end->rank < std::ssize(ranks_);
  };
  for (const MpirunMessage& message : messages) {
    if (verbose_ || !message.is_redundant) messages_ += message.text;
    if (lost_host_.empty()) lost_host_ = message.lost_host;
    lacks_daemon_ |= message.lacks_daemon;
    if (message.is_hang_up && (!abort_ || now_ - abort_->since < kHangUpLag)) {
      has_hang_up_ = true;
      if (link_.empty()) link_ = message.link;
    }
    if (is_of_a_rank(message.aborted)) {
      const auto [rank, code] = *message.aborted;
      // This message explains the rank's end, even if the report of that end has come first.
      const Failure failure(code % 256, name(rank) + " failed first: it called MPI_Abort.");
      if (blamed_rank_ == rank) failure_ = failure;
      blame(rank, failure);
    }
    if (is_of_a_rank(message.unstarted)) {
      const auto [rank, code] = *message.unstarted;
      blame(rank, {code, concat(name(rank), " cannot start: mpirun cannot run halayrun there. ",
                                code == EXIT_FAILURE ? "Its reason is above."
                                                     : "Each host needs Halay at the same path.")});
    }
    if (is_of_a_rank(message.killed))
      take_ending(message.killed->rank, message.killed->number, /*ordered=*/false);
  }
}

bool Monitor::has_failed() const {
  return failure_ || kill_ || secondary_failure_ || (abort_ && now_ - abort_->since >= kAbortDelay);
}

bool Monitor::has_given_up() const {
  return given_up_ || (kill_ && now_ - kill_->since >= kTimeToEndJob);
}

void Monitor::tick(Duration now) {
  now_ = now;
  if (now - last_text_ > 1s) take_mpirun_messages(parser_.flush(/*is_over=*/false));
  if (abort_ && !kill_ && !has_hang_up_ && now - abort_->since >= kHangUpLag)
    blame(abort_->rank, explain_abort(abort_->rank, 0));
  if (has_failed() || given_up_) return;
  watch_start();
  watch_hosts();
  watch_init();
}

void Monitor::watch_start() {
  const auto is_not_started = [](const Rank& rank) { return rank.stage == Stage::NotStarted; };
  if (!reached(now_ - last_start_, limits_.start) || std::ranges::none_of(ranks_, is_not_started))
    return;
  given_up_.emplace(EXIT_FAILURE,
                    concat("the start takes too long: after ", in_seconds(limits_.start),
                           ", mpirun has not started ", describe(is_not_started),
                           ". If the hosts are only slow, raise --start-timeout."));
}

void Monitor::watch_hosts() {
  std::map<std::string, Duration> last_heard;
  for (const Rank& rank : ranks_) {
    if (rank.stage == Stage::NotStarted || rank.has_ended) continue;
    last_heard[rank.host] = std::max(last_heard[rank.host], rank.last_heard);
  }
  const auto is_lost = [&](const Rank& rank) {
    const auto host = last_heard.find(rank.host);
    return host != last_heard.end() && reached(now_ - host->second, limits_.lost_host);
  };
  if (std::ranges::none_of(ranks_, is_lost)) return;
  given_up_.emplace(EXIT_FAILURE,
                    concat("a host is down, stopped or cut off: nothing has been heard for ",
                           in_seconds(limits_.lost_host), " from ", describe(is_lost), '.'));
}

void Monitor::watch_init() {
  const auto is_inside = [](const Rank& rank) {
    return rank.stage == Stage::InInit && !rank.has_ended;
  };
  if (!first_init_ || std::ranges::none_of(ranks_, is_inside)) return;
  // mpirun does not mind a rank that leaves before any has reached MPI_Init.
  if (std::ranges::any_of(ranks_, [&](const Rank& rank) {
        return rank.has_skipped_init() &&
               now_ - std::max(*first_init_, rank.last_heard) >= kReportLag;
      })) {
    given_up_ = explain_skipped_init(EXIT_FAILURE);
    return;
  }
  const bool is_over = reached(now_ - *first_init_, limits_.init_timeout);
  if (!is_over && !reached(now_ - last_init_report_, limits_.init_report)) return;
  last_init_report_ = now_;
  const std::string stopped = describe([](const Rank& rank) { return rank.is_stopped; });
  const std::string late = describe([](const Rank& rank) { return rank.stage < Stage::InInit; });
  std::string message =
      concat("init() has waited ", (now_ - *first_init_) / 1s, " s on ", describe(is_inside), ". ");
  if (!stopped.empty()) {
    message += "A signal has stopped " + stopped + '.';
  } else if (!late.empty()) {
    message += "It has not been called on " + late + '.';
  } else {
    message +=
        "All ranks have called it, so MPI may be unable to connect them: check the "
        "firewalls, or choose --network-interfaces.";
  }
  if (!is_over) {
    say(message);
    return;
  }
  given_up_.emplace(EXIT_FAILURE, message + " Giving up.");
}

std::optional<Failure> Monitor::finish(int code, bool was_killed) {
  take_mpirun_messages(parser_.flush(/*is_over=*/true));
  if (given_up_) return given_up_;
  // A lost host is the cause of whatever the ranks have reported.
  if (!lost_host_.empty() || lacks_daemon_) return explain_lost_host();
  if (left_without_shutdown_ && code != 0) {
    return Failure(EXIT_FAILURE, name(*left_without_shutdown_) +
                                     " failed first: it exited with code 0, but without shutting "
                                     "down, as after _exit() or an error that it has caught.");
  }
  if (failure_ && failure_->code == 0) failure_->code = std::max(code, 1);
  if (failure_) return failure_;
  if (code != 0 && crash_ && is_crashing()) return explain_ending(crash_->rank, crash_->signal);
  if (kill_) return explain_ending(kill_->rank, kill_->signal);
  if (has_failed())
    return abort_ ? explain_abort(abort_->rank, std::max(code, 1)) : secondary_failure_;
  if (code == 0) {
    const std::string cut = describe([](const Rank& rank) { return !rank.is_done; });
    if (!cut.empty()) say("mpirun has dropped the end of the output of " + cut + '.');
    return std::nullopt;
  }
  if (was_killed) return Failure(code, "mpirun itself " + describe_ending(code - 128) + '.');
  if (code > 128 && code - 128 < NSIG && std::ranges::any_of(ranks_, &Rank::is_silent))
    return explain_killed_supervisor(code - 128);
  if (abort_) return explain_abort(abort_->rank, code);
  if (first_init_ && std::ranges::any_of(ranks_, &Rank::has_skipped_init))
    return explain_skipped_init(code);
  return Failure(code, concat("mpirun has ended the job with code ", code, '.'));
}

Failure Monitor::explain_skipped_init(int code) const {
  return {code, describe(&Rank::has_skipped_init) +
                    " exited without calling init(), which other ranks did."};
}

Failure Monitor::explain_lost_host() const {
  const bool has_begun =
      std::ranges::any_of(ranks_, [](const Rank& rank) { return rank.stage != Stage::NotStarted; });
  if (has_begun && !lost_host_.empty()) {
    return {EXIT_FAILURE, "a host is down, or its processes were killed: mpirun has lost " +
                              name_host(lost_host_) + '.'};
  }
  return {EXIT_FAILURE,
          concat("mpirun cannot start its daemon ",
                 lost_host_.empty() ? "on one of the hosts" : "for " + name_host(lost_host_),
                 ". Each host needs the same Open MPI at the same path.")};
}

// mpirun has the signal in its exit code, but has named no rank. 4.1 forgets the rank if it dies
// before the last host has reported the start of its own. A supervisor lingers after its rank's
// clean end, and may be the one that was killed.
Failure Monitor::explain_killed_supervisor(int signal) const {
  if (std::ranges::count(ranks_, false, &Rank::has_ended) == 1 &&
      std::ranges::none_of(ranks_, &Rank::left_cleanly)) {
    const auto only = std::ranges::find(ranks_, false, &Rank::has_ended);
    return explain_ending(static_cast<int>(only - ranks_.begin()), signal);
  }
  return {128 + signal, concat("a rank and its supervisor were ended by signal ", signal,
                               ". No end was reported by ", describe(&Rank::is_silent), '.')};
}

Failure Monitor::explain_abort(int rank, int code) const {
  const std::string first = name(rank);
  if (!has_hang_up_) return {code, first + " failed first: it has aborted inside MPI."};
  const std::string silent = describe(&Rank::is_silent);
  return {EXIT_FAILURE,
          concat("a rank has died, or the network has failed: ", "a connection ",
                 link_.empty() ? "" : "between " + link_ + ' ', "has broken, and ", first,
                 " has aborted.", silent.empty() ? "" : " No end was reported by " + silent + '.')};
}

// Names the ranks on a host. mpirun calls it by the name that it was given, or by the host's own.
std::string Monitor::name_host(const std::string& host) const {
  const std::string wanted = lower_case(host);
  const std::string ranks = describe([&](const Rank& rank) {
    return lower_case(name_for_mpirun(rank.host)) == wanted ||
           (lower_case(rank.machine) + '.').starts_with(wanted + '.');
  });
  return ranks.empty() ? host : ranks;
}

std::string Monitor::name(int rank) const {
  return concat("rank ", rank, " (", ranks_[rank].host, ')');
}

std::string Monitor::describe(const std::function<bool(const Rank&)>& is_meant) const {
  constexpr std::size_t kNamed = 8;
  std::map<std::string, std::vector<int>> by_host;
  StringList hosts;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (!is_meant(ranks_[rank])) continue;
    std::vector<int>& ranks = by_host[ranks_[rank].host];
    if (ranks.empty()) hosts.push_back(ranks_[rank].host);
    ranks.push_back(rank);
  }
  for (std::string& host : hosts) host = concat(format_ranks(by_host[host]), " (", host, ')');
  if (hosts.size() > kNamed) {
    hosts.resize(kNamed);
    hosts.back() = concat("those of ", by_host.size() - kNamed + 1, " more hosts");
  }
  return join(hosts, ", ");
}

}  // namespace halay::launcher
