// Trains under Adasum on three ranks, each of which has moments of its own, through changes.

#include <halay/torch.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

namespace {

namespace optim = torch::optim;
using torch::Tensor;

constexpr int kSteps = 6;
constexpr double kRate = 0.1;

// A State knows it only by its save() and load().
class SummingOptimizer final : public optim::Optimizer {
 public:
  explicit SummingOptimizer(const Tensor& weights)
      : Optimizer({optim::OptimizerParamGroup({weights})},
                  std::make_unique<optim::SGDOptions>(kRate)),
        sum(torch::zeros_like(weights)) {}

  Tensor step(LossClosure /*closure*/) override {
    const Tensor& weights = param_groups()[0].params()[0];
    weights.detach().sub_(sum.add_(weights.grad()), param_groups()[0].options().get_lr());
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("sum", sum); }
  void load(torch::serialize::InputArchive& archive) override { archive.read("sum", sum); }

  Tensor sum;
};

enum class Kind : std::uint8_t { Adam, Summing };
enum class Fault : std::uint8_t { None, GiveUp, Kill };

class Training {
 public:
  explicit Training(Kind kind) {
    if (kind == Kind::Adam) {
      optimizer_ = std::make_unique<optim::Adam>(std::vector{weights_}, kRate);
    } else {
      optimizer_ = std::make_unique<SummingOptimizer>(weights_);
    }
    state_.add("optimizer", *optimizer_).add("step", step_);
    state_.add_reset_callback([this] { options().set_lr(kRate * (halay::rank() + 1)); });
  }

  // Trains for kSteps more, with a fault in the third. False if a newcomer has skipped that.
  bool run(Fault fault, halay::ReduceOp op = halay::Adasum) {
    static int calls = 0;
    const int end = step_ + kSteps;
    const std::string file = c10::str("fault ", ++calls);  // So that it happens once in the job.
    own_.clear();
    return halay::elastic::run(state_, calls, [&] {
      halay::DistributedOptimizer optimizer(*optimizer_, {.op = op});  // A failure destroys it.
      check_resumption(op);
      while (step_ < end) {
        if (step_ == end - 1) await_three_ranks();
        optimizer.zero_grad();
        (weights_ - torch::arange(4).add(step_).mul(halay::rank() + 1).sin())
            .square()
            .sum()
            .backward();
        optimizer.step();  // It shows that all ranks have made the commit before it.
        if (step_ == end - 4 && halay::rank() == 0) meet(fault, file);
        own_[++step_] = moments();
        state_.commit();
      }
      TORCH_CHECK(fault == Fault::None || std::filesystem::exists(file), "no fault has happened");
    });
  }

  const Tensor& weights() const { return weights_; }

  void check_own_sync() {
    state_.sync();
    TORCH_CHECK(has_moments_of_root(), "sync() has left a rank its own moments");
  }

  void clear_root_on_reset() {
    state_.add_reset_callback([this] {
      if (halay::rank() == 0) optimizer_->state().clear();
    });
  }

 private:
  optim::OptimizerOptions& options() const { return optimizer_->param_groups()[0].options(); }

  Tensor moments() const {
    if (const auto* summing = dynamic_cast<SummingOptimizer*>(optimizer_.get()))
      return summing->sum.clone();
    if (optimizer_->state().empty()) return torch::zeros({8}, at::kDouble);
    auto& state = dynamic_cast<optim::AdamParamState&>(*optimizer_->state().begin()->second);
    return torch::cat({state.exp_avg(), state.exp_avg_sq()});
  }

  bool has_moments_of_root() const { return moments().equal(halay::broadcast(moments(), 0)); }

  void check_resumption(halay::ReduceOp op) const {
    TORCH_CHECK(options().get_lr() == kRate, "the learning rate is not that of rank 0");
    const bool keeps_own = op == halay::Adasum && own_.contains(step_);
    TORCH_CHECK(has_moments_of_root() == (halay::rank() == 0 || !keeps_own),
                "the moments are another rank's in step ", step_);
    TORCH_CHECK(!keeps_own || moments().equal(own_.at(step_)), "the moments are not the commit's");
  }

  void await_three_ranks() {
    while (halay::size() < 3) {
      state_.check_host_updates();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  static void meet(Fault fault, const std::string& file) {
    if (fault == Fault::None || std::filesystem::exists(file)) return;
    std::ofstream(file).close();
    if (fault == Fault::Kill) kill(getpid(), SIGKILL);
    throw halay::Error(halay::ErrorCode::Aborted, "the program gives the round up");
  }

  const Tensor weights_ = torch::ones({4}, at::kDouble).requires_grad_();
  std::unique_ptr<optim::Optimizer> optimizer_;
  int step_ = 0;
  std::map<int, Tensor> own_;  // This process's moments in this call. No rollback touches them.
  halay::elastic::State state_;
};

void work() {
  for (const Kind kind : {Kind::Adam, Kind::Summing}) {
    Training calm(kind), troubled(kind);
    for (int call = 0; call < 2; ++call) {  // The second starts from the moments of rank 0.
      calm.run(Fault::None);
      troubled.run(Fault::GiveUp);
      TORCH_CHECK(troubled.weights().equal(calm.weights()), "a change has altered the weights");
    }
  }

  // Without Adasum, the ranks must stay equal, whatever rank 0 has done in a reset callback.
  Training averaged(Kind::Adam);
  averaged.clear_root_on_reset();
  averaged.run(Fault::GiveUp, halay::Average);

  Training killed(Kind::Adam);
  TORCH_CHECK(killed.run(Fault::Kill), "the newcomer has skipped the last call");
  killed.check_own_sync();
  std::cout << "all moments are right\n";
}

}  // namespace

int main() try {
  halay::init();
  work();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
