#include "runtime/backends/shm/shm_backend.h"

#include <halay/hooks.h>

#include <atomic>

#include "runtime/core/call_in_progress.h"
#include "support/backoff.h"

namespace halay {
namespace {

// Enough to make the rest of the engine's step cheap, and few enough to keep it responsive.
constexpr int kRoundsPerCall = 8;

// With fewer, filling a stripe's pipeline and waking its thread would cost more than it gains.
constexpr std::size_t kLeastChunksPerStripe = 4;

// The engine stands still while compute threads work, so they return after the first of these. A
// thread whose stripes wait for another rank returns after the second.
constexpr Duration kLongestShare = std::chrono::milliseconds(1);
constexpr Duration kLongestIdleShare = std::chrono::microseconds(50);

}  // namespace

ShmBackend::ShmBackend(HostMemory memory, Reducer reducer, std::size_t chunk_bytes,
                       Striping striping)
    : chunk_bytes_(chunk_bytes), ranks_(memory.size()), cores_(striping.cores) {
  stripes_.reserve(striping.stripes);
  for (int stripe = 0; stripe < striping.stripes; ++stripe) {
    stripes_.emplace_back(memory, reducer, chunk_bytes);
    memory.offset += region_bytes(chunk_bytes, ranks_);
  }
}

void ShmBackend::start(Batch& batch) {
  const Range range{0, batch.extent()};
  Started& started = started_.emplace_back(Started{&batch, stripes_of(batch), {}});
  for (int stripe = 0; stripe < started.stripes; ++stripe) {
    started.place[stripe] = stripes_[stripe].pushed();
    stripes_[stripe].push(batch, range.slice(stripe, started.stripes));
  }
}

int ShmBackend::stripes_of(const Batch& batch) const {
  if (stripes_.size() == 1) return 1;
  const std::size_t chunks = ShmPlan::chunks(batch, chunk_bytes_, ranks_);
  return static_cast<int>(
      std::clamp<std::size_t>(chunks / kLeastChunksPerStripe, 1, stripes_.size()));
}

bool ShmBackend::progress() {
  if (started_.empty()) return false;
  const bool moved = step_with_compute_threads() || step_in_turns();
  if (moved) finish_batches();
  return moved;
}

bool ShmBackend::step_in_turns() {
  for (std::size_t tried = 0; tried < stripes_.size(); ++tried) {
    Stripe& stripe = stripes_[turn_];
    if (++turn_ == stripes_.size()) turn_ = 0;
    int rounds = 0;
    while (rounds < kRoundsPerCall && stripe.advance(/*records=*/true)) ++rounds;
    if (rounds > 0) return true;
  }
  return false;
}

// Wakes the threads only if there is work for two, so a wait for a late rank leaves them asleep.
bool ShmBackend::step_with_compute_threads() {
  const Started& oldest = started_.front();
  int ready = 0;
  for (int stripe = 0; stripe < oldest.stripes && oldest.stripes > 1; ++stripe) {
    if (is_unfinished(oldest, stripe) && stripes_[stripe].can_advance()) ++ready;
  }
  const ComputeThreads* pool = ready > 1 ? idle_compute_threads() : nullptr;
  const int available = pool == nullptr ? 1 : pool->count();
  // A pool wakes all of its threads, and those beyond this rank's cores would stall other ranks.
  if (available < 2 || available > cores_) return false;

  const int threads = std::min(available, oldest.stripes);
  const Clock::time_point deadline = Clock::now() + kLongestShare;
  // The timeline has one row for the engine, so all threads' work is one slice.
  const Phase phase(Phase::in_shared_memory(*oldest.batch), *oldest.batch);
  std::atomic<bool> moved = false;
  pool->run(threads, [&](int thread) {
    const CallInProgress call;  // A signal may arrive on any of the threads.
    if (step_share(oldest, thread, threads, deadline)) moved = true;
  });
  return moved;
}

// Steps the stripes that fall to one of the threads.
bool ShmBackend::step_share(const Started& started, int thread, int threads,
                            Clock::time_point deadline) {
  bool has_moved = false;
  Clock::time_point last_move = Clock::now();
  while (true) {
    bool has_work = false, moves = false;
    for (int stripe = thread; stripe < started.stripes; stripe += threads) {
      if (!is_unfinished(started, stripe)) continue;
      has_work = true;
      moves |= stripes_[stripe].advance(/*records=*/false);
    }
    const Clock::time_point now = Clock::now();
    if (moves) {
      has_moved = true;
      last_move = now;
    } else {
      relax();
    }
    if (!has_work || now > deadline || now - last_move > kLongestIdleShare) return has_moved;
  }
}

void ShmBackend::finish_batches() {
  for (; !started_.empty(); started_.pop_front()) {
    const Started& oldest = started_.front();
    for (int stripe = 0; stripe < oldest.stripes; ++stripe) {
      if (is_unfinished(oldest, stripe)) return;
    }
    // Compute threads may have done all of a short batch, in the wake of a long one.
    const Phase marks_the_start(Phase::kPack, *oldest.batch, /*shown=*/false);
    oldest.batch->state = Batch::State::Finished;
  }
}

}  // namespace halay
