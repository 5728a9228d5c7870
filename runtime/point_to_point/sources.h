#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "runtime/collectives/operation.h"
#include "runtime/ipc/own_doorbell.h"
#include "support/thread.h"

namespace halay {

/// What this rank has exposed, and the thread that answers other ranks' questions from it, one at a
/// time. That thread also does all the freeing, which may wait for Python's lock. It starts when it
/// is first needed. Thread-safe.
class Sources : public std::enable_shared_from_this<Sources> {
 public:
  /// A question that gets an error for an answer.
  struct Refusal {
    int to;
    std::int64_t tag;
    std::string reason;
  };

  /// What the pipeline has to pass on. Each question leads to one answer or one refusal.
  struct Output {
    std::vector<Message> messages;  ///< For receive() on other ranks.
    Operations answers;             ///< Sends, which are valid until retire() or close().
    std::vector<Refusal> refusals;
  };

  Sources(int rank, std::shared_ptr<OwnDoorbell> doorbell)
      : rank_(rank), doorbell_(std::move(doorbell)) {}

  /// The message with which the receive that has this tag asks its peer.
  static std::string question_of(std::int64_t tag, std::string_view name,
                                 std::string_view question);

  /// See Runtime::expose().
  void expose(const std::string& name, std::weak_ptr<const Source> source);

  /// Keeps `held` until all of `ranks` have made this call. The first of them counts the calls.
  void let_go(const std::string& name, std::vector<int> ranks, std::shared_ptr<const void> held);

  void receive(int from, std::string_view bytes);

  bool has_output() const { return has_output_; }
  Output flush();

  /// The answer has been sent.
  void retire(const Operation& answer);

  /// Whether anything has ever been exposed.
  bool is_in_use() const { return is_in_use_; }

  /// Some question has yet to get its answer or refusal.
  bool is_busy() const { return open_questions_ > 0; }

  /// Once the pipeline is gone: frees everything, and ends the thread. It does not wait long for a
  /// source that is stuck.
  void close();

  /// Has the thread end, without waiting for it or freeing anything.
  void abandon();

 private:
  enum class Tag : std::uint8_t { Question, LetGo, Free };
  enum class Phase : std::uint8_t { Open, Closed, Abandoned };

  struct Question {
    int from;
    std::int64_t tag = 0;
    std::string name{}, text{};
  };

  struct Hold {
    std::shared_ptr<const void> held;
    std::vector<int> ranks;  // Empty until this rank has let go.
    std::size_t calls = 0;
  };

  // These five need the lock.
  void start_thread();
  void publish();
  void refuse(const Question& question, std::string reason);
  void count_call(const std::string& name);
  void end_hold(const std::string& name);

  void run();
  void answer(const Question& question, const std::weak_ptr<const Source>& exposed);

  const int rank_;
  const std::shared_ptr<OwnDoorbell> doorbell_;

  std::mutex mutex_;  // Guards the members down to the blank line. Taken after the driver's.
  std::condition_variable changed_;
  Phase phase_ = Phase::Open;
  std::map<std::string, std::weak_ptr<const Source>> sources_;
  std::map<std::string, Hold> holds_;
  std::deque<Question> questions_;
  std::map<const Operation*, std::shared_ptr<const void>> answers_;
  std::vector<std::shared_ptr<const void>> garbage_;
  Output output_;
  std::unique_ptr<Task<void>> thread_;

  std::atomic<bool> has_output_ = false;  // Sequentially consistent, for the Doorbell.
  std::atomic<bool> is_in_use_ = false;
  std::atomic<std::size_t> open_questions_ = 0;
};

}  // namespace halay
