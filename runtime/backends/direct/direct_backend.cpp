#include "runtime/backends/direct/direct_backend.h"

#include <halay/error.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <thread>

#include "runtime/ipc/arena.h"
#include "support/clock.h"

namespace halay {
namespace {

// What one call of progress() reads at most, from all ranks together, unless one step is more.
constexpr std::size_t kDirectBytesPerCall = std::size_t{2} << 20;

// A peer that is still in this rank's buffers after so long is stopped or short of a core.
constexpr auto kPatienceWithPeers = std::chrono::milliseconds(100);

}  // namespace

DirectBackend::DirectBackend(std::unique_ptr<Backend> staged, HostMemory memory, PeerArenas arenas,
                             Reducer reducer)
    : staged_(std::move(staged)),
      memory_(std::move(memory)),
      arenas_(std::move(arenas)),
      reducer_(reducer),
      rank_(memory_.rank),
      size_(memory_.size()),
      sources_(size_) {}

void DirectBackend::start(Batch& batch) {
  queue_.push_back(&batch);
  decide_while_possible();
}

bool DirectBackend::progress() {
  const bool moved = !queue_.empty() && advance();
  return staged_->progress() || moved;
}

// Both back ends must get their batches in the same order on all ranks, so none overtakes another.
void DirectBackend::decide_while_possible() {
  while (state_ == State::New && !queue_.empty()) {
    const Batch& batch = *queue_.front();
    if (batch.is_adasum() || batch.extent() < kLeastBytes) {
      hand_over();
      continue;
    }
    ++number_;
    access_ = control(rank_).offer.describe(batch, rank_);
    // Beyond two ranks, reading all of every input would cost more than staging.
    if (batch.kind == Batch::Kind::Allreduce && size_ > 2) access_ &= Offer::kOwnSlice;
    announce(access_);
    if (access_ == Offer::kNone) {
      hand_over();
    } else {
      state_ = State::Offered;
    }
  }
}

bool DirectBackend::advance() {
  bool moved = state_ == State::Offered && await_offers();
  if (state_ == State::Working) moved |= work();
  if (state_ == State::Done) moved |= finish();
  decide_while_possible();
  return moved;
}

// No rank can have finished a batch that this one has yet to work on. So one that is further on has
// handed it over.
bool DirectBackend::await_offers() {
  std::uint64_t common = access_;
  bool all_have_answered = true;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const std::uint64_t status = control(peer).status;
    if (status / kStatuses < number_) {
      all_have_answered = false;
    } else {
      common &= status / kStatuses == number_ ? status : Offer::kNone;
    }
  }
  if (common == Offer::kNone) {
    hand_over();
    return true;
  }
  if (!all_have_answered) return false;
  state_ = State::Working;
  is_sliced_ = (common & Offer::kOwnSlice) != 0;
  const Range whole{0, queue_.front()->extent()};
  left_ = is_sliced_ ? whole.slice(rank_, size_) : whole;
  return true;
}

// Once a rank has withdrawn, the batch stays as it is, until the news of the failure ends it.
bool DirectBackend::work() {
  Control& own = control(rank_);
  own.is_working = true;
  if (has_any_withdrawn()) {
    own.is_working = false;
    return false;
  }
  Batch& batch = *queue_.front();
  const Phase phase(Phase::in_shared_memory(batch), batch);
  for (std::size_t read = 0; read < kDirectBytesPerCall && left_.size() > 0;) {
    const Range step{left_.begin, std::min(left_.begin + PeerArenas::kReach, left_.end)};
    if (batch.reduces()) {
      reduce(batch, step);
    } else {
      copy(batch, step);
    }
    left_.begin = step.end;
    read += step.size() * size_;
  }
  if (left_.size() == 0) {
    state_ = State::Done;
    announce(access_ + kDone);
  }
  own.is_working = false;
  return true;
}

// A rank withdraws before its program can change a buffer. So if none has after all are done, all
// have read the right values.
bool DirectBackend::finish() {
  const auto status = [this](int peer) { return control(peer).status.load(); };
  const std::uint64_t last_before_done = kStatuses * number_ + Offer::kAnyAccess;
  if (!memory_.others_have_passed(last_before_done, status) || has_any_withdrawn()) return false;
  Batch& batch = *queue_.front();
  const auto is_shared = [](const Piece& piece) {
    return Arena::get().locate(piece.output, piece.bytes).has_value();
  };
  if (is_sliced_ && !std::ranges::all_of(batch.lanes.front().pieces, is_shared)) {
    throw Error(ErrorCode::Aborted,
                "an allreduce has lost its shared memory to the failure of another group");
  }
  batch.state = Batch::State::Finished;
  queue_.pop_front();
  state_ = State::New;
  return true;
}

void DirectBackend::hand_over() {
  Batch& batch = *queue_.front();
  queue_.pop_front();
  state_ = State::New;
  staged_->start(batch);
}

void DirectBackend::announce(std::uint64_t status) {
  memory_.publish(control(rank_).status, kStatuses * number_ + status);
}

bool DirectBackend::has_any_withdrawn() const {
  for (int peer = 0; peer < size_; ++peer) {
    if (control(peer).withdrawn == number_) return true;
  }
  return false;
}

bool DirectBackend::abandon() {
  bool let_go = staged_->abandon();
  if (state_ == State::New) return let_go;
  control(rank_).is_working = false;  // It is still set if work() has thrown.
  control(rank_).withdrawn = number_;
  if (wait_until_peers_stop() || (access_ & Offer::kOwnSlice) == 0) return let_go;
  for (const Piece& piece : queue_.front()->lanes.front().pieces)
    let_go &= Arena::get().make_private(piece.output);
  return let_go;
}

bool DirectBackend::wait_until_peers_stop() const {
  const Clock::time_point deadline = Clock::now() + kPatienceWithPeers;
  for (int peer = 0; peer < size_; ++peer) {
    while (control(peer).is_working && !arenas_.has_ended(peer)) {
      if (Clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }
  return true;
}

void DirectBackend::reduce(const Batch& batch, Range range) {
  const std::size_t lane = batch.scatters() ? rank_ : 0;
  batch.lanes[lane].for_each(range.begin, range.end, [&](const Piece& piece) {
    // Other ranks may have cut the lane elsewhere.
    for (std::size_t done = 0, bytes = 0; done < piece.bytes; done += bytes) {
      bytes = piece.bytes - done;
      arenas_.forget_pointers();
      targets_.clear();
      for (int peer = 0; peer < size_; ++peer) {
        if (peer == rank_) continue;
        const Offer::Run run = control(peer).offer.run_at(lane, range.begin + piece.offset + done);
        bytes = std::min(bytes, run.bytes);
        sources_[peer] = arenas_.at(peer, run.input);
        if (is_sliced_) targets_.push_back(arenas_.at(peer, run.output));
      }
      sources_[rank_] = piece.input + done;
      reducer_(batch.reduction, {.sources = sources_.data(),
                                 .source_count = size_,
                                 .output = piece.output + done,
                                 .copy = is_sliced_ ? targets_.front() : nullptr,
                                 .bytes = bytes});
      for (std::size_t i = 1; i < targets_.size(); ++i)
        std::memcpy(targets_[i], piece.output + done, bytes);
    }
  });
}

void DirectBackend::copy(const Batch& batch, Range range) {
  for (std::size_t i = 0; i < batch.lanes.size(); ++i) {
    const Lane& lane = batch.lanes[i];
    const int source = batch.scatters() ? static_cast<int>(i) : lane.source;
    if (source == rank_) {
      pass_through(lane, range);
    } else if (batch.scatters()) {
      fetch(source, rank_, batch.incoming[source], range);
    } else {
      fetch(source, i, lane, range);
    }
  }
}

void DirectBackend::fetch(int source, std::size_t its_lane, const Lane& into, Range range) {
  into.for_each(range.begin, range.end, [&](const Piece& piece) {
    for (std::size_t done = 0, bytes = 0; done < piece.bytes; done += bytes) {
      const Offer::Run run =
          control(source).offer.run_at(its_lane, range.begin + piece.offset + done);
      bytes = std::min(piece.bytes - done, run.bytes);
      arenas_.forget_pointers();
      std::memcpy(piece.output + done, arenas_.at(source, run.input), bytes);
    }
  });
}

}  // namespace halay
