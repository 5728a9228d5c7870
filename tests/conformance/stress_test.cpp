// Random programs against the reference. All ranks draw the same program, and each plays its part.
// HALAY_STRESS_OPS and HALAY_STRESS_SEED choose the length and the program.

#include <random>
#include <thread>

#include "runtime/common/job.h"
#include "runtime/common/text.h"
#include "runtime/common/traits.h"
#include "tests/conformance/trial.h"

namespace halay::test {
namespace {

class Program {
 public:
  Program(Runtime& runtime, unsigned seed)
      : runtime_(runtime),
        rank_(runtime.place().rank),
        size_(runtime.place().size),
        shared_(seed),
        own_(seed * 64 + rank_) {}

  int ops() const { return ops_; }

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

  void remove_sets() {
    for (const ProcessSet& set : std::exchange(sets_, {}))
      EXPECT_TRUE(runtime_.remove_process_set(set));
  }

 private:
  struct Planned {
    std::string name;
    Trial trial;
    bool mismatch;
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
      return sets_.pop_back();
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
    } while (traits.reduces && (!is_defined(tensor.dtype, signature.op) ||
                                (tensor.dtype == DataType::Bool && signature.prescale != 1)));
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
    Planned op{name, {known->second, set.ranks(), 0U + ops_, {}, !one_in(4)}, false};
    std::vector<int> active;
    for (const int rank : op.trial.members)
      (is_absent(rank) ? op.trial.absent : active).push_back(rank);
    ops_ += active.empty() ? 0 : 1;
    op.mismatch = active.size() > 1 && one_in(12);
    if (op.mismatch && pick(active) == rank_) op.trial.signature.shape.push_back(2);
    return op;
  }

  void run_step(const auto& is_absent) {
    std::vector<Planned> named, unnamed;
    for (int position = draw(12); position >= 0; --position) {
      Planned op = draw_op(position, is_absent);
      if (is_absent(rank_) || std::ranges::count(op.trial.members, rank_) == 0) continue;
      (op.name.empty() ? unnamed : named).push_back(std::move(op));
    }
    std::ranges::shuffle(named, own_);
    std::vector<std::pair<Attempt, Planned>> started;
    while (!named.empty() || !unnamed.empty()) {
      std::vector<Planned>& from =
          unnamed.empty() || (!named.empty() && own_() % 2 == 0) ? named : unnamed;
      dawdle();
      started.emplace_back(Attempt(runtime_, from.back().name, from.back().trial), from.back());
      from.pop_back();
    }
    std::ranges::shuffle(started, own_);
    for (auto& [attempt, op] : started) {
      const std::string objection = op.trial.objection();
      EXPECT_TRUE(op.mismatch         ? attempt.fails_with(ErrorCode::Mismatch, "shape")
                  : objection.empty() ? attempt.is_right()
                                      : attempt.fails_with(ErrorCode::InvalidUsage, objection))
          << "op " << op.trial.seed;
    }
  }

  Runtime& runtime_;
  int rank_, size_;
  std::mt19937 shared_, own_;
  std::vector<ProcessSet> sets_;
  std::map<std::pair<int, std::string>, Signature> signatures_;
  int ops_ = 0;
};

TEST_P(Conformance, RunsRandomProgramsLikeTheReference) {
  const int ops = number_in("HALAY_STRESS_OPS").value_or(300);
  Program program(runtime(), number_in("HALAY_STRESS_SEED").value_or(size()) * 3 +
                                 static_cast<int>(GetParam()));
  while (program.ops() < ops) {
    program.run_epoch();
    if (HasFailure()) return;
  }
  program.remove_sets();
}

}  // namespace
}  // namespace halay::test
