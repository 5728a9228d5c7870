#include "runtime/backends/adasum/adasum.h"

#include <deque>
#include <list>
#include <utility>

#include "runtime/backends/chunks.h"

namespace halay::adasum {
namespace {

// One Adasum batch, as a series of steps for the inner back end. Each tensor is sliced by itself,
// so its bits do not depend on what it was fused with.
class AdasumRun {
 public:
  AdasumRun(Batch& batch, Processor& processor, int rank, int size)
      : batch_(batch), processor_(processor), rank_(rank), size_(size) {}

  Batch& scatter() {
    Batch& step = add_step();
    step.ready = std::exchange(batch_.ready, {});
    step.lay_out(Batch::Kind::Alltoall, size_);
    for (const Piece& piece : pieces())
      step.scatter_bytes += Range{0, piece.bytes}.slice_bytes(size_);
    lay_out(step);
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      const Piece& piece = pieces()[i];
      for (int peer = 0; peer < size_; ++peer) {
        std::byte* row = tensors_[i].rows + peer * tensors_[i].stride;
        const Range slice = slice_of(piece, peer);
        step.lanes[peer].append(piece.input + slice.begin, peer == rank_ ? row : nullptr,
                                slice.size());
        if (peer != rank_) step.incoming[peer].append(nullptr, row, slice_of(piece, rank_).size());
      }
    }
    return step;
  }

  bool can_go_on() const { return steps_.back().state != Batch::State::Running; }
  bool is_all_started() const { return tensors_.front().is_root(); }

  Batch& climb() {
    const Batch& before = steps_.back();
    Batch& step = add_step();
    Dots* const first = next_dots_;
    for (Level& level : tensors_) {
      level.width = std::max(2 * level.width, 1);
      level.below = std::exchange(level.dots, next_dots_);
      if (!level.is_root()) next_dots_ += level.pairs() * level.buckets;
    }
    processor_.compute(tensors_, before, step);
    if (is_all_started()) return gather(step);
    step.lay_out(Batch::Kind::Allreduce, size_);
    step.reduction = Reduction{.dtype = DataType::Float64};
    auto* const bytes = reinterpret_cast<std::byte*>(first);
    step.lanes.front().append(bytes, bytes, (next_dots_ - first) * sizeof(Dots));
    return step;
  }

  // Gives the batch the state of its last step. True once that has finished.
  bool report() {
    batch_.started = steps_.front().started;
    batch_.ended = steps_.back().ended;
    batch_.done = steps_.back().done;
    batch_.state = steps_.back().state;
    return batch_.state == Batch::State::Finished;
  }

 private:
  const std::vector<Piece>& pieces() const { return batch_.lanes.front().pieces; }
  Range slice_of(const Piece& piece, int rank) const {
    return Range{0, piece.bytes}.slice(rank, size_);
  }

  Batch& add_step() {
    steps_.emplace_back().count_as(batch_);
    return steps_.back();
  }

  // The rows of all tensors, then their weights, then the Dots of one level after another.
  void lay_out(Batch& first) {
    const Reduction& r = batch_.reduction;
    const std::size_t row_bytes = first.scatter_bytes * size_;
    const std::size_t weight_count = pieces().size() * size_;
    const std::size_t dot_count = 2 * weight_count * processor_.buckets();
    memory_ = processor_.allocate(
        row_bytes + weight_count * sizeof(double) + dot_count * sizeof(Dots), first);
    std::byte* rows = memory_.get();
    auto* weights = reinterpret_cast<double*>(rows + row_bytes);
    next_dots_ = reinterpret_cast<Dots*>(weights + weight_count);
    for (const Piece& piece : pieces()) {
      const std::size_t stride = Range{0, piece.bytes}.slice_bytes(size_);
      tensors_.push_back({r.dtype, rows, stride, slice_of(piece, rank_).size() / size_of(r.dtype),
                          size_, /*width=*/0, weights, processor_.buckets(), nullptr, nullptr,
                          r.prescale, r.postscale});
      rows += stride * size_;
      weights += size_;
    }
  }

  Batch& gather(Batch& step) const {
    step.lay_out(Batch::Kind::Broadcast, size_);
    for (int source = 0; source < size_; ++source) {
      Lane lane{.source = source};
      for (std::size_t i = 0; i < tensors_.size(); ++i) {
        const Range slice = slice_of(pieces()[i], source);
        lane.append(source == rank_ ? tensors_[i].rows : nullptr, pieces()[i].output + slice.begin,
                    slice.size());
      }
      if (lane.bytes > 0) step.lanes.push_back(std::move(lane));
    }
    return step;
  }

  Batch& batch_;
  Processor& processor_;
  int rank_, size_;
  std::shared_ptr<std::byte> memory_;
  std::vector<Level> tensors_;
  Dots* next_dots_ = nullptr;
  std::deque<Batch> steps_;  // A deque, since the inner back end points into it.
};

// Ranks get to a run's next step at different times. Later batches therefore wait until its last
// one has started, which keeps the inner back end's order the same on all.
class AdasumBackend final : public Backend {
 public:
  AdasumBackend(std::unique_ptr<Backend> inner, std::unique_ptr<Processor> processor, int rank,
                int size)
      : processor_(std::move(processor)), inner_(std::move(inner)), rank_(rank), size_(size) {}

  std::string_view name() const override { return inner_->name(); }

  void start(Batch& batch) override {
    if (batch.is_adasum() || is_climbing() || !waiting_.empty()) {
      waiting_.push_back(&batch);
    } else {
      inner_->start(batch);
    }
  }

  bool progress() override {
    bool moved = inner_->progress();
    if (runs_.empty() && waiting_.empty()) return moved;
    if (is_climbing() && runs_.back().can_go_on()) {
      inner_->start(runs_.back().climb());
      moved = true;
    }
    for (; !waiting_.empty() && !is_climbing(); waiting_.pop_front()) {
      Batch& batch = *waiting_.front();
      inner_->start(batch.is_adasum()
                        ? runs_.emplace_back(batch, *processor_, rank_, size_).scatter()
                        : batch);
      moved = true;
    }
    runs_.remove_if([](AdasumRun& run) { return run.is_all_started() && run.report(); });
    return moved;
  }

  bool needs_polling() const override { return inner_->needs_polling(); }
  bool abandon() override { return inner_->abandon(); }

 private:
  bool is_climbing() const { return !runs_.empty() && !runs_.back().is_all_started(); }

  std::unique_ptr<Processor> processor_;
  std::list<AdasumRun> runs_;
  std::deque<Batch*> waiting_;
  std::unique_ptr<Backend> inner_;
  int rank_, size_;
};

}  // namespace

std::unique_ptr<Backend> add_to(std::unique_ptr<Backend> inner,
                                std::unique_ptr<Processor> processor, int rank, int size) {
  return std::make_unique<AdasumBackend>(std::move(inner), std::move(processor), rank, size);
}

}  // namespace halay::adasum
