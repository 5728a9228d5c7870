#include "launcher/monitor.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "runtime/common/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// Calls `take` for each whole line of `text`, which keeps the rest.
template <typename Take>
void for_whole_lines(std::string& text, Take take) {
  std::size_t begin = 0;
  for (std::size_t end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1)
    take(text.substr(begin, end - begin));
  text.erase(0, begin);
}

std::string word_after(const std::string& text, std::string_view mark, std::size_t from = 0) {
  const std::size_t at = text.find(mark, from);
  if (at == std::string::npos) return {};
  const std::size_t begin = at + mark.size();
  return text.substr(begin, text.find_first_of(" \n", begin) - begin);
}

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

Monitor::Monitor(const Plan& plan, Limits limits, bool verbose)
    : moves_ranks_(plan.moves_ranks), limits_(limits), verbose_(verbose) {
  for (const std::string& host : plan.host_of_rank) ranks_.push_back({host});
}

void Monitor::take(const Piece& piece, Duration now) {
  now_ = now;
  if (piece.rank == Piece::kMpirun) {
    last_text_ = now;
    unread_text_ += piece.bytes;
    for_whole_lines(unread_text_, [&](const std::string& line) { take_mpirun_line(line); });
  } else if (piece.rank < std::ssize(ranks_)) {
    Rank& rank = ranks_[piece.rank];
    rank.last_heard = now;
    if (piece.stream != Stream::Reports) return;
    rank.unread += piece.bytes;
    for_whole_lines(rank.unread,
                    [&](const std::string& line) { take_report(piece.rank, unpack(line)); });
  }
}

void Monitor::take_report(int rank, Words report) {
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
    if (!first_init_) first_init_ = last_init_report_ = now_;
  } else if (kind == "ready" || kind == "finalize") {
    state.stage = kind == "ready" ? Stage::Ready : Stage::Finalized;
  } else if (kind == "stopped" || kind == "continued") {
    state.is_stopped = kind == "stopped";
  } else if (kind == "done") {
    state.is_done = true;
    has_all_output_ |=
        !state.left_cleanly || deserter_ == rank || std::ranges::all_of(ranks_, &Rank::is_done);
  } else if (kind == "ended") {
    take_ending(rank, whole_number(report[1]).value_or(0), report[2] == "1");
  }
}

void Monitor::take_ending(int rank, int status, bool ordered) {
  ranks_[rank].has_ended = true;
  if (ordered || failure_ || given_up_) return;
  if (status == 0) {
    ranks_[rank].left_cleanly = true;
    if (!deserter_ && ranks_[rank].stage == Stage::Ready) deserter_ = rank;
    return;
  }
  failure_.emplace(exit_code(status),
                   concat(name(rank), ranks_.size() > 1 ? " failed first: it " : " ",
                          describe_ending(status), '.'));
}

void Monitor::take_mpirun_line(const std::string& line) {
  const bool is_rule = line.size() >= 20 && line.find_first_not_of('-') == std::string::npos;
  const bool was_open = !block_.empty();
  block_ += line + '\n';
  if (is_rule == was_open) end_block();
}

void Monitor::end_block() {
  const std::string block = std::exchange(block_, {});
  const auto has = [&](std::string_view text) { return block.find(text) != std::string::npos; };
  if (has("Remote daemon:") && lost_host_.empty())
    lost_host_ = word_after(block, " on node ", block.find("Remote daemon:"));
  const auto aborted = whole_number(word_after(block, "MPI_ABORT was invoked on rank "));
  if (aborted && *aborted < std::ssize(ranks_) && !failure_)
    failure_.emplace(0, name(*aborted) + " failed first: it called MPI_Abort.");
  // The supervisor has been killed with its rank.
  const auto killed = whole_number(word_after(block, "noticed that process rank "));
  const auto signal = whole_number(
      word_after(block.substr(std::min(block.find("exited on"), block.size())), "signal "));
  if (killed && signal && *killed < std::ssize(ranks_))
    take_ending(*killed, *signal, /*ordered=*/false);
  // These are about the supervisor's exit, which the last line says better, or are harmless.
  const bool is_echo = has("exited with non-zero status") ||
                       has("Primary job  terminated normally") || has("Forwarding signal 18") ||
                       has("Warning: setpgid(");
  if (verbose_ || !is_echo) messages_ += block;
}

void Monitor::tick(Duration now) {
  now_ = now;
  if (now - last_text_ > 1s) end_block();
  if (failure_ || given_up_) return;
  watch_start();
  watch_hosts();
  watch_init();
}

void Monitor::watch_start() {
  const auto is_unheard = [](const Rank& rank) { return rank.stage == Stage::Unheard; };
  if (!reached(now_ - last_start_, limits_.start) || std::ranges::none_of(ranks_, is_unheard))
    return;
  given_up_.emplace(EXIT_FAILURE,
                    concat("the start takes too long: after ", in_seconds(limits_.start),
                           ", mpirun has not started ", describe(is_unheard),
                           ". If the hosts are only slow, raise --start-timeout."));
}

void Monitor::watch_hosts() {
  std::map<std::string, Duration> last_heard;
  for (const Rank& rank : ranks_) {
    if (rank.stage == Stage::Unheard || rank.has_ended) continue;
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
  const bool is_over = reached(now_ - *first_init_, limits_.init_timeout);
  if (!is_over && !reached(now_ - last_init_report_, limits_.init_report)) return;
  last_init_report_ = now_;
  const std::string stopped = describe([](const Rank& rank) { return rank.is_stopped; });
  const std::string late = describe([](const Rank& rank) { return rank.stage < Stage::InInit; });
  const std::string message = concat(
      "init() has waited ", (now_ - *first_init_) / 1s, " s on ", describe(is_inside), ". ",
      !stopped.empty() ? "A signal has stopped " + stopped + '.'
      : !late.empty()  ? "It has not been called on " + late + '.'
                      : "All ranks have called it, so MPI may be unable to connect them: check the "
                        "firewalls, or choose --network-interfaces.");
  if (!is_over) return say(message);
  given_up_.emplace(EXIT_FAILURE, message + " Giving up.");
}

std::optional<Failure> Monitor::finish(int code) {
  if (!unread_text_.empty()) take_mpirun_line(std::exchange(unread_text_, {}));
  end_block();
  if (given_up_) return given_up_;
  if (!lost_host_.empty()) {
    // What a rank has suffered at the same time is an effect.
    const std::string ranks = describe([&](const Rank& rank) {
      return rank.host == lost_host_ || rank.machine == lost_host_ ||
             rank.machine.starts_with(lost_host_ + '.');
    });
    return Failure(EXIT_FAILURE,
                   concat("a host is down, or its processes were killed: mpirun has lost ",
                          ranks.empty() ? lost_host_ : ranks, '.'));
  }
  if (deserter_ && code != 0) {
    return Failure(EXIT_FAILURE, name(*deserter_) +
                                     " failed first: it exited with code 0, but without shutting "
                                     "down, as after _exit() or an error that it has caught.");
  }
  if (failure_ && failure_->code == 0) failure_->code = std::max(code, 1);
  if (const std::string cut = describe([](const Rank& rank) { return !rank.is_done; });
      code == 0 && !failure_ && !cut.empty()) {
    say("mpirun has dropped the end of the output of " + cut + '.');
  }
  if (failure_ || code == 0) return failure_;
  const std::string silent = describe([](const Rank& rank) { return !rank.has_ended; });
  if (code > 128 && !silent.empty()) {
    return Failure(code, concat("a rank and its supervisor were ended by signal ", code - 128,
                                ". No end was reported by ", silent, '.'));
  }
  const std::string absent =
      describe([](const Rank& rank) { return rank.left_cleanly && rank.stage == Stage::Started; });
  return Failure(code, first_init_ && !absent.empty()
                           ? absent + " exited without calling init(), which other ranks did."
                           : concat("mpirun has ended the job with code ", code, '.'));
}

std::string Monitor::name(int rank) const {
  return concat("rank ", rank, " (", ranks_[rank].host, ')');
}

std::string Monitor::describe(const std::function<bool(const Rank&)>& is_meant) const {
  constexpr std::size_t kNamed = 8;
  std::map<std::string, std::vector<int>> by_host;
  Words hosts;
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
