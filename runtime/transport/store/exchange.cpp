// A key may be left from an earlier start, and nothing that the ranks know tells which start this
// is: even torchrun's count of restarts can differ between hosts. So every rank draws a nonce, and
// believes only a value that repeats it.
//
//   call      rank 0's nonce, its size, and the ranks that it still misses
//   answer/R  the nonce of the call that rank R has seen last, its own nonce, its size, its bytes
//   table     every rank's nonce and bytes, or why there is no job

#include "runtime/transport/store/exchange.h"

#include <halay/error.h>

#include <algorithm>
#include <iterator>
#include <optional>

#include "runtime/core/wire.h"
#include "runtime/transport/endpoint.h"
#include "support/text.h"

namespace halay {

KeyValueStore::~KeyValueStore() = default;

namespace store {
namespace {

struct Call {
  std::string nonce;
  int size = 0;
  std::vector<int> missing;

  std::string encode() const { return Writer().put(nonce, size, missing).take(); }
  void decode(Reader in) { in.fill(nonce, size, missing); }
};

struct Answer {
  std::string call, nonce;
  int size = 0;
  std::string bytes;

  std::string encode() const { return Writer().put(call, nonce, size, bytes).take(); }
  void decode(Reader in) { in.fill(call, nonce, size, bytes); }
};

struct Table {
  std::vector<std::string> nonces, bytes;
  std::string problem;

  std::string encode() const { return Writer().put(nonces, bytes, problem).take(); }
  void decode(Reader in) { in.fill(nonces, bytes, problem); }
};

class Exchange {
 public:
  Exchange(const Rendezvous& rendezvous, const std::string& round, const std::string& bytes)
      : store_(*rendezvous.store),
        rank_(rendezvous.rank),
        prefix_(round + '/'),
        own_{"", random_token(), rendezvous.size, bytes} {}

  Table lead(StartWait& wait) {
    answers_.resize(own_.size);
    answers_[0] = own_;
    call_ = {own_.nonce, own_.size, {}};
    std::optional<Clock::time_point> last_call;
    wait.until(
        [&] {
          if (collect_answers()) return true;
          // Ranks that differ may wait for one that does not exist. The others get time to hear.
          if (!last_call && !disagreement().empty()) last_call = Clock::now() + kTimeToHear;
          return last_call && Clock::now() > *last_call;
        },
        [this] { return awaited(); });

    Table table{{}, {}, disagreement()};
    for (const Answer& answer : answers_) {
      table.nonces.push_back(answer.nonce);
      table.bytes.push_back(answer.bytes);
    }
    write("table", table.encode());
    return table;
  }

  Table follow(StartWait& wait) {
    Table table;
    try {
      wait.until(
          [&] {
            answer_call();
            if (own_.call.empty()) return false;
            table = read<Table>("table");
            return rank_ < std::ssize(table.nonces) && table.nonces[rank_] == own_.nonce;
          },
          [this] { return awaited(); });
    } catch (...) {
      withdraw();
      throw;
    }
    return table;
  }

 private:
  static constexpr Duration kTimeToHear = std::chrono::seconds(1);

  template <typename Action>
  auto use_store(Action action) try {
    return action();
  } catch (const std::exception& error) {
    has_store_failed_ = true;
    const std::string_view text = error.what();  // Torch's go on with a backtrace.
    throw Error(ErrorCode::Aborted, concat("the store failed while rank ", rank_, " waited for ",
                                           awaited(), ": ", text.substr(0, text.find('\n'))));
  }

  void write(const std::string& key, const std::string& value) {
    use_store([&] { store_.set(prefix_ + key, value); });
  }

  // An empty value if there is none, or one that another version or a crash has left.
  template <typename Value>
  Value read(const std::string& key) {
    const std::optional<std::string> bytes = use_store([&] { return store_.find(prefix_ + key); });
    if (!bytes) return {};
    try {
      Value value;
      value.decode(Reader(*bytes));
      return value;
    } catch (const Error&) {
      return {};
    }
  }

  static std::string answer_key(int rank) { return "answer/" + std::to_string(rank); }

  // Returns the ranks that are missing.
  std::vector<int> read_answers(bool known_ones_too) {
    std::vector<int> missing;
    for (int rank = 1; rank < own_.size; ++rank) {
      if (!known_ones_too && !answers_[rank].nonce.empty()) continue;
      const auto answer = read<Answer>(answer_key(rank));
      answers_[rank] = answer.call == own_.nonce ? answer : Answer{};
      if (answers_[rank].nonce.empty()) missing.push_back(rank);
    }
    return missing;
  }

  // True once all have answered.
  bool collect_answers() {
    std::vector<int> missing = read_answers(/*known_ones_too=*/false);
    // An early rank may have given up since, or started anew.
    if (missing.empty()) missing = read_answers(/*known_ones_too=*/true);
    if (missing.empty()) return true;
    if (missing != call_.missing) {
      call_.missing = std::move(missing);
      write("call", call_.encode());
    }
    return false;
  }

  std::string disagreement() const {
    std::vector<Opinion> opinions;
    for (int rank = 0; rank < own_.size; ++rank) {
      if (!answers_[rank].nonce.empty())
        opinions.push_back({std::to_string(answers_[rank].size), {rank}});
    }
    return describe_disagreement("the size", opinions);
  }

  void answer_call() {
    const auto call = read<Call>("call");
    if (call.nonce.empty()) return;
    if (!call_.nonce.empty() && call.encode() != call_.encode()) has_heard_rank_0_ = true;
    call_ = call;
    if (call.nonce == own_.call) return;
    own_.call = call.nonce;
    write(answer_key(rank_), own_.encode());
  }

  void withdraw() noexcept try {
    if (!own_.call.empty() && !has_store_failed_) write(answer_key(rank_), "none");
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the first error is the one to report.
  }

  std::string awaited() const {
    std::vector<int> missing = call_.missing;
    std::erase(missing, rank_);
    if (rank_ == 0) return missing.empty() ? "the other ranks" : format_ranks(missing);
    if (!call_.nonce.empty() && call_.size != own_.size) {
      return concat("rank 0, which last started a job of ", call_.size, " ranks and not of ",
                    own_.size);
    }
    return has_heard_rank_0_ && !missing.empty() ? format_ranks(missing) : "rank 0";
  }

  KeyValueStore& store_;
  const int rank_;
  const std::string prefix_;
  Answer own_;
  Call call_;                      // As last written or read.
  bool has_heard_rank_0_ = false;  // The call has changed, and so is not an old one.
  bool has_store_failed_ = false;
  std::vector<Answer> answers_;  // On rank 0. Without a nonce where the rank is missing.
};

}  // namespace

std::vector<std::string> exchange(const Rendezvous& rendezvous, const std::string& round,
                                  const std::string& bytes, StartWait& wait) {
  Exchange own(rendezvous, round, bytes);
  Table table = rendezvous.rank == 0 ? own.lead(wait) : own.follow(wait);
  if (!table.problem.empty()) {
    throw Error(ErrorCode::InvalidArgument, "the ranks do not form one job: " + table.problem);
  }
  return std::move(table.bytes);
}

}  // namespace store
}  // namespace halay
