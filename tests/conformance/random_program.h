#pragma once

#include <halay/traits.h>

#include <map>
#include <random>
#include <thread>

#include "support/text.h"
#include "tests/conformance/trial.h"

namespace halay::test {

/// Random ops, sets, joins and mismatches, against the reference. All ranks draw the same program,
/// and each plays its part.
class RandomProgram {
 public:
  RandomProgram(Runtime& runtime, unsigned seed)
      : runtime_(runtime),
        rank_(runtime.place().rank),
        size_(runtime.place().size),
        shared_(seed),
        own_(seed * 64 + rank_) {}

  /// Runs about that many ops. Throws if the runtime fails.
  void run(int ops) {
    while (ops_ < ops) {
      run_epoch();
      if (testing::Test::HasFailure()) return;
    }
    end();
  }

 private:
  void run_epoch() {
    if (one_in(4)) change_sets();
    const bool joins = one_in(2);
    std::vector<int> steps(size_, 4);
    for (int& count : steps) count = joins ? draw(5) : count;
    for (int step = 0; step < std::ranges::max(steps); ++step) {
      run_step([&](int rank) { return steps[rank] <= step; });
    }
    if (!joins) return;
    dawdle();
    const auto last = static_cast<std::uint64_t>(runtime_.join());
    const Work vote =
        runtime_.run({.signature = {.collective = Collective::Barrier}, .votes = {1UL << last}});
    EXPECT_EQ(vote.tally()[0], 1UL << last) << "ranks disagree on who joined last";
  }

  void end() {
    for (const ProcessSet& set : std::exchange(sets_, {}))
      EXPECT_TRUE(runtime_.remove_process_set(set));
    check_started();
  }

  struct Planned {
    std::string name;
    Trial trial;
    std::string mismatch;  // What one rank gives otherwise, if anything.
  };

  int draw(std::size_t count) { return static_cast<int>(shared_() % count); }
  bool one_in(std::size_t count) { return draw(count) == 0; }
  auto pick(const auto& choices) { return choices[draw(choices.size())]; }

  void dawdle() {
    if (own_() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own_() % 2000));
  }

  void change_sets() {
    if (!sets_.empty() && (sets_.size() == 3 || one_in(3))) {
      std::swap(sets_[draw(sets_.size())], sets_.back());
      EXPECT_TRUE(runtime_.remove_process_set(sets_.back()));
      sets_.pop_back();
      return;
    }
    std::vector<int> ranks = ranks_below(size_);
    std::erase_if(ranks, [this](int) { return one_in(3); });
    if (ranks.empty() || std::ssize(ranks) == size_ ||
        std::ranges::count(sets_, ranks, &ProcessSet::ranks) > 0)
      return;
    sets_.push_back(runtime_.add_process_set(ranks));
  }

  TensorType draw_tensor(const Signature& signature) {
    const Traits& traits = traits_of(signature.collective);
    TensorType tensor;
    do {
      tensor.dtype = pick(kDataTypes);
    } while (traits.reduces &&
             (!is_defined(tensor.dtype, signature.op) ||
              (tensor.dtype == DataType::Bool && signature.prescale * signature.postscale != 1)));
    tensor.shape.resize(draw(3) + (traits.by_rows ? 1 : 0));
    for (std::int64_t& extent : tensor.shape) extent = draw(6);
    if (tensor.shape.size() == 1 && one_in(8)) tensor.shape[0] = draw(one_in(10) ? 20'000 : 700);
    return tensor;
  }

  Signature draw_signature(const ProcessSet& set) {
    using enum Collective;
    Signature s{.collective = pick(std::array{Allreduce, Allreduce, Allreduce, Broadcast, Allgather,
                                              Alltoall, Reducescatter, BroadcastObject}),
                .root = pick(set.ranks()),
                .process_set = set.id()};
    if (traits_of(s.collective).reduces)
      s.op = s.collective == Allreduce && one_in(6) ? Adasum : pick(kOps);
    if (s.op != Product && one_in(5)) s.prescale = 2;
    if (s.op != Product && one_in(8)) s.postscale = 2;
    const TensorType first = draw_tensor(s);
    s.dtype = first.dtype;
    s.shape = first.shape;
    if (s.collective == Alltoall || !one_in(4)) return s;
    for (int more = 1 + draw(3); more > 0; --more) s.group.push_back(draw_tensor(s));
    return s;
  }

  // A name mostly keeps its signature, so that the cache has something to get right.
  Planned draw_op(int position, const auto& is_absent) {
    const ProcessSet set = sets_.empty() || one_in(3) ? runtime_.process_set(0) : pick(sets_);
    const std::string name = one_in(4) ? "" : concat('t', position, '.', draw(2));
    const auto [known, is_new] = signatures_.try_emplace({set.id(), name});
    if (is_new || one_in(3)) known->second = draw_signature(set);
    Planned op{name, {known->second, set.ranks(), 0U + ops_, {}, !one_in(4)}, ""};
    std::vector<int> active;
    for (const int rank : op.trial.members)
      (is_absent(rank) ? op.trial.absent : active).push_back(rank);
    ops_ += active.empty() ? 0 : 1;
    if (active.size() < 2 || !one_in(12)) return op;
    op.mismatch = one_in(2) ? "shape" : "dtype";
    if (pick(active) != rank_) return op;
    Signature& own = op.trial.signature;
    if (op.mismatch == "shape") {
      own.shape.push_back(2);
    } else {
      own.dtype = own.dtype == DataType::Float32 ? DataType::Float64 : DataType::Float32;
    }
    return op;
  }

  // Its ops stay in flight until this rank's next step, through any join or change of the sets.
  void run_step(const auto& is_absent) {
    if (!is_absent(rank_)) check_started();
    std::vector<Planned> named, unnamed;
    for (int position = draw(12); position >= 0; --position) {
      Planned op = draw_op(position, is_absent);
      if (is_absent(rank_) || std::ranges::count(op.trial.members, rank_) == 0) continue;
      (op.name.empty() ? unnamed : named).push_back(std::move(op));
    }
    std::ranges::shuffle(named, own_);
    while (!named.empty() || !unnamed.empty()) {
      std::vector<Planned>& from =
          unnamed.empty() || (!named.empty() && own_() % 2 == 0) ? named : unnamed;
      dawdle();
      started_.emplace_back(Attempt(runtime_, from.back().name, from.back().trial), from.back());
      from.pop_back();
    }
    if (!one_in(3) || is_absent(rank_)) return;
    const Work barrier = runtime_.run({.name = "barrier",
                                       .signature = {.collective = Collective::Barrier},
                                       .votes = {1UL << rank_}});
    for (int rank = 0; rank < size_; ++rank) {
      EXPECT_EQ((barrier.tally()[0] >> rank & 1) == 0, is_absent(rank));
    }
  }

  void check_started() {
    std::ranges::shuffle(started_, own_);
    for (auto& [attempt, op] : started_) {
      const std::string objection = op.trial.objection();
      SCOPED_TRACE(concat("op ", op.trial.seed));
      if (!op.mismatch.empty()) {
        EXPECT_TRUE(attempt.fails_with(ErrorCode::Mismatch, op.mismatch));
      } else if (!objection.empty()) {
        EXPECT_TRUE(attempt.fails_with(ErrorCode::InvalidUsage, objection));
      } else {
        EXPECT_TRUE(attempt.is_right());
      }
    }
    started_.clear();
  }

  Runtime& runtime_;
  int rank_, size_;
  std::mt19937 shared_, own_;
  std::vector<ProcessSet> sets_;
  std::vector<std::pair<Attempt, Planned>> started_;
  std::map<std::pair<int, std::string>, Signature> signatures_;
  int ops_ = 0;
};

}  // namespace halay::test
