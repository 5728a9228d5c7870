#pragma once

#include <halay/runtime.h>

#include <atomic>

#include "runtime/collectives/batch.h"
#include "runtime/core/group.h"
#include "runtime/negotiation/negotiator.h"
#include "support/prefetch.h"

namespace halay {

/// The memory of one of an op's tensors.
struct TensorBuffers {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t bytes = 0;  ///< Of the input, until the op is settled. Then see AgreedTensor::bytes.
  std::function<void*(std::size_t)> allocate{};
};

/// What one rank asks of another in Runtime::fetch(), and gets.
struct Fetch {
  std::string question{};  ///< As a message.
  std::string answer{};
};

/// One submitted op. The submitter fills it in, and from then on only the engine's driver touches
/// it, until the end of kIncomplete publishes `error`, `votes` and `done` to the waiter.
struct Operation : Proposal {
  /// Who still needs the op. Whoever ends a hold may not touch the op afterwards, unless it has
  /// another: with none left, the next op of this name takes the object over.
  enum Hold : std::uint8_t {
    kIncomplete = 1,  ///< Its waiter may not go on yet.
    kUnretired = 2,   ///< Its buffers are in use.
    kUnseen = 4,      ///< The caller does not know that it is complete.
    kWork = 8,        ///< Its Work exists.
    kAllHolds = 15,
  };
  std::atomic<std::uint8_t> holds = 0;

  void end(unsigned ended) { holds &= static_cast<std::uint8_t>(~ended); }
  bool is_complete() const { return (holds & kIncomplete) == 0; }
  bool holds_name() const { return (holds & (kIncomplete | kUnseen)) != 0; }

  std::atomic<bool> speculative = false;  ///< Until somebody waits for it. Publishes nothing.
  std::atomic<bool> spoiled = false;      ///< A failure came between its completion and its end.
  std::atomic<bool> awaited = false;      ///< A thread is blocked on it.
  std::atomic<Clock::time_point> spared_until{};  ///< It does not time out before.
  bool running = false;
  bool early = false;        ///< It was speculative at first.
  std::uint64_t number = 0;  ///< In the order of submission.
  std::size_t position = 0;  ///< Among the pipeline's unfinished ops.

  const Group* members = nullptr;  ///< Valid until the op is retired.
  TensorBuffers first;
  std::shared_ptr<void> owner;
  std::vector<Part> parts;
  std::vector<TensorBuffers> others;  ///< Of a grouped op.
  std::vector<Block> blocks;
  std::vector<std::int64_t> block_counts;  ///< Only with the signature's `counts`.
  std::vector<std::int64_t> counts;        ///< Of an alltoall: see its rules.
  std::int64_t tag = 0;
  Fetch* fetch = nullptr;  ///< Of the receive that asks, and of the send that answers.
  TensorBuffers& buffers(std::size_t index) { return index == 0 ? first : others[index - 1]; }
  /// Of a grouped op: how many of its tensors are in batches that have not got that far.
  std::size_t incomplete = 0, unretired = 0;

  void* stream = nullptr;
  std::vector<std::shared_ptr<Fence>> ready;
  std::shared_ptr<Fence> done;

  Duration timeout{0};                   ///< See Request::timeout.
  Duration taken{0};                     ///< On the watchdog's clock.
  Clock::time_point submitted, decided;  ///< Only while a timeline is recorded.
  std::int64_t queued_bytes = 0;         ///< What the timeline counts for it until it is decided.
  std::string name;                      ///< Only if that is not the key.
};

/// One tensor of an op.
struct OpTensor {
  Operation* operation;
  std::uint32_t index;
  bool grouped;  ///< Known here, since the op is often out of the cache.
};

using Operations = std::vector<Operation*>;

/// Fetches the op that a loop at `position` will soon reach. A thousand ops outgrow a core's cache,
/// and each stage does too little with one to hide a miss.
template <typename Pointer>
void prefetch_ahead(const std::vector<Pointer>& operations, std::size_t position) {
  constexpr std::size_t kAhead = 4;
  if (position + kAhead < operations.size())
    prefetch(static_cast<Operation&>(*operations[position + kAhead]));
}

}  // namespace halay
