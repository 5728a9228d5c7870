// elastic::State and elastic::Sampler in a fixed job. elastic_trainer.cpp has the changes of ranks.

#include <halay/torch/elastic.h>

#include "tests/torch/training.h"

namespace halay::test {
namespace {

using MakeOptimizer = std::function<std::unique_ptr<optim::Optimizer>(const std::vector<Tensor>&)>;

// Its state is known only to its save() and load().
struct Decaying : optim::Optimizer {
  explicit Decaying(const std::vector<Tensor>& parameters)
      : Optimizer(parameters, std::make_unique<optim::SGDOptions>(0.1)) {}

  Tensor step(LossClosure closure) override {
    closure();
    const double rate = param_groups()[0].options().get_lr() / static_cast<double>(++steps);
    for (const Tensor& each : param_groups()[0].params()) {
      if (each.grad().defined()) each.detach().sub_(each.grad() * rate);
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    archive.write("steps", steps);
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue value;
    archive.read("steps", value);
    steps = value.toInt();
  }

  std::int64_t steps = 0;
};

template <typename Class>
MakeOptimizer maker(const auto&... options) {
  return [=](const std::vector<Tensor>& parameters) {
    return std::make_unique<Class>(parameters, options...);
  };
}

std::vector<MakeOptimizer> all_optimizers() {
  return {maker<optim::SGD>(momentum_and_decay()),
          maker<optim::Adam>(optim::AdamOptions(0.01).amsgrad(true)),
          maker<optim::AdamW>(optim::AdamWOptions(0.01)),
          maker<optim::Adagrad>(optim::AdagradOptions(0.1).lr_decay(0.1)),
          maker<optim::RMSprop>(optim::RMSpropOptions(0.01).momentum(0.5).centered(true)),
          maker<optim::LBFGS>(optim::LBFGSOptions(0.1).max_iter(2).history_size(2)),
          maker<Decaying>()};
}

// Trains by itself, on batches that follow from `batch`.
struct Student {
  Student(const MakeOptimizer& make, int seed) : net(seed), optimizer(make(net->parameters())) {
    net->conv->weight.set_data(net->conv->weight.contiguous());  // For LBFGS.
    state.add("net", net)
        .add("optimizer", *optimizer)
        .add("scheduler", scheduler)
        .add("batch", batch);
  }

  void train(int steps) {
    for (const int end = batch + steps; batch < end; ++batch) {
      optimizer->step([&] {
        optimizer->zero_grad();
        Tensor loss = net->loss(0, batch, /*use_b=*/batch == 2);
        loss.backward();
        return loss;
      });
      scheduler.step();
    }
  }

  Tensor weights() const {
    std::vector<Tensor> parts;
    for (const Tensor& each : net->parameters()) parts.push_back(each.detach().flatten());
    return torch::cat(parts);
  }

  Net net;
  std::unique_ptr<optim::Optimizer> optimizer;
  optim::StepLR scheduler{*optimizer, 2, 0.5};
  int batch = 0;
  elastic::State state;
};

TEST(ElasticState, RollsEachOptimizerBackAndGivesItToRanksThatHaveNoState) {
  for (const MakeOptimizer& make : all_optimizers()) {
    Student unbroken(make, 0), student(make, rank());
    const optim::Optimizer& optimizer = *unbroken.optimizer;
    SCOPED_TRACE(typeid(optimizer).name());
    unbroken.train(3);
    const void* memory = student.net->conv->weight.const_data_ptr();
    if (rank() == 0) student.train(1);
    if (rank() == 2) student.train(3);  // So it has state that rank 0 lacks.
    student.state.sync();
    student.state.commit();
    student.train(2);
    student.state.restore();
    EXPECT_FALSE(student.net->conv->weight.grad().defined());
    student.train(2);
    EXPECT_TRUE(close(student.weights(), unbroken.weights(), kTolerance));
    EXPECT_EQ(student.net->conv->weight.const_data_ptr(), memory);
  }
}

TEST(ElasticState, LetsAnAccumulationGoOnIntoTheNextCall) {
  Tensor weight = torch::ones(1, torch::requires_grad());
  optim::SGD sgd({weight}, 0.1);
  elastic::State state;
  state.add("optimizer", sgd);
  for (int epoch = 0; epoch < 3; ++epoch) elastic::run(state, epoch, [&] { weight.backward(); });
  EXPECT_EQ(weight.grad().item<float>(), 3);
}

TEST(ElasticState, KeepsAnOptimizersMemoryAndOptions) {
  Net net(rank());
  optim::Adam adam(net->parameters(), optim::AdamOptions().betas({0.5, 0.1 * rank()}));
  DistributedOptimizer wrapper(adam);
  optim::ReduceLROnPlateauScheduler plateau(adam, optim::ReduceLROnPlateauScheduler::min, 0.5, 1);
  elastic::State state;
  state.add("optimizer", wrapper).add("plateau", plateau);
  net->loss(rank(), 0).backward();
  adam.step();
  const auto average = [&] {
    return static_cast<optim::AdamParamState&>(*adam.state().at(net->a->bias.unsafeGetTensorImpl()))
        .exp_avg();
  };
  const void* memory = average().const_data_ptr();
  const Tensor of_first = broadcast(average(), 0);
  plateau.step(1);
  state.sync();
  state.commit();
  average().zero_();
  plateau.step(2);
  plateau.step(2);
  ASSERT_LT(adam.param_groups()[0].options().get_lr(), 1e-3);
  plateau.step(0);
  state.restore();
  plateau.step(0.5);
  plateau.step(0.5);
  const auto& options = static_cast<optim::AdamOptions&>(adam.param_groups()[0].options());
  EXPECT_EQ(options.lr(), 1e-3);
  EXPECT_EQ(std::get<1>(options.betas()), 0);
  EXPECT_EQ(average().const_data_ptr(), memory);
  EXPECT_TRUE(close(average(), of_first));
  EXPECT_NO_THROW(check_replicas(net)) << "an optimizer brings its parameters along";
}

TEST(ElasticState, TakesVariablesOfAnySizeAndLayout) {
  const auto made = [](int r) {
    std::vector<Tensor> all{values_of(r, {r + 1}),
                            values_of(r, {}),
                            values_of(r, {0, 3}),
                            values_of(r, {4, 6}).slice(1, 0, 6, 2),
                            values_of(r, {1}).expand({3}),
                            r == 0 ? values_of(r, {2}).to(at::kHalf) : Tensor(),
                            values_of(r, {3, 3}).to_sparse(),
                            values_of(r, {2}).cpu()};
    all.resize(all.size() + r);
    return all;
  };
  std::vector<Tensor> tensors = made(rank());
  Tensor best = own({2}), last = rank() == 0 ? own({2}, 1) : best;
  std::string text(rank() + 1, 'a');
  std::vector<double> losses(rank());
  std::optional<int> patience = rank();
  elastic::State state;
  state.add("tensors", tensors).add("best", best).add("last", last);
  state.add("text", text).add("losses", losses).add("patience", patience);
  state.sync();
  state.commit();

  const Tensor data = values_of(0, {5, 2}, 7);
  last = data[3];
  best.add_(1);
  tensors.erase(tensors.begin());
  text.clear();
  losses.push_back(1);
  patience.reset();
  state.restore();
  const std::vector<Tensor> expected = made(0);
  ASSERT_EQ(tensors.size(), expected.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    EXPECT_EQ(tensors[i].device(), expected[i].device()) << i;
    EXPECT_EQ(tensors[i].layout(), expected[i].layout()) << i;
    EXPECT_TRUE(close(tensors[i].to_dense(), expected[i].to_dense())) << i;
  }
  EXPECT_TRUE(close(best, values_of(0, {2})));
  EXPECT_TRUE(close(last, values_of(0, {2}, 1)));
  EXPECT_TRUE(close(data, values_of(0, {5, 2}, 7))) << "memory outside the state was written";
  EXPECT_EQ(text, "a");
  EXPECT_TRUE(losses.empty());
  EXPECT_EQ(patience, 0);
}

TEST(ElasticState, KeepsAModulesBuffersModeAndFrozenParameters) {
  Net net(rank());
  net->b->bias.set_requires_grad(rank() != 0);
  net->b->train(rank() != 0);
  elastic::State state;
  state.add("net", net);
  state.sync();
  state.commit();
  net->eval();
  net->offset.zero_();
  net->b->bias.set_requires_grad(true);
  state.restore();
  EXPECT_TRUE(net->a->is_training());
  EXPECT_FALSE(net->b->is_training());
  EXPECT_FALSE(net->b->bias.requires_grad());
  EXPECT_TRUE(close(net->offset, Net(0)->offset));
}

TEST(ElasticState, LeavesEachRankItsOwnGeneratorUnlessItIsACommitBehind) {
  const auto seeded = [](int seed) { return at::make_generator<at::CPUGeneratorImpl>(seed); };
  const auto draw = [](const at::Generator& from) { return torch::randn({3}, from); };
  const at::Generator mine = seeded(rank() + 1), shared = seeded(0);
  elastic::State state;
  state.add("mine", mine).add("shared", shared);
  state.commit();
  if (rank() == 0) {
    draw(shared);
    state.commit();  // In a fixed job it waits for nobody.
  }
  state.sync();
  state.commit();
  draw(mine);
  draw(shared);
  state.restore();
  const at::Generator twin = seeded(0);
  draw(twin);
  EXPECT_TRUE(close(draw(shared), draw(twin)));
  EXPECT_TRUE(close(draw(mine), draw(seeded(rank() + 1))));
}

TEST(ElasticState, RewindsTheGeneratorOfItsDevice) {
  const auto draw = [] { return torch::rand({3}, test_device()); };
  elastic::State state;
  state.add("generator", at::globalContext().defaultGenerator(test_device()));
  draw();
  state.commit();
  const Tensor first = draw();
  state.restore();
  EXPECT_TRUE(close(draw(), first));
}

TEST(ElasticState, KeepsItsCommitWholeIfASyncIsCutOff) {
  struct Failing : elastic::Handler {
    void save() override { calls += 's'; }
    void restore() override { calls += 'r'; }
    void sync() override { throw std::runtime_error("cut off"); }
    std::string calls;
  };
  Tensor tensor = own({rank() + 3});
  const auto handler = std::make_shared<Failing>();
  elastic::State state;
  state.add("tensor", tensor).add("handler", handler);
  state.commit();
  EXPECT_THROW(state.sync(), std::runtime_error);
  ASSERT_TRUE(close(tensor, values_of(0, {3})));
  state.restore();
  EXPECT_TRUE(close(tensor, own({rank() + 3})));
  EXPECT_EQ(handler->calls, "sr");
}

TEST(ElasticState, ExplainsMistakes) {
  int step = rank();
  nn::Linear layer(2, rank() == 1 ? 4 : 3);
  elastic::State state;
  state.add("step", step).add("layer", layer);
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"\"step\" already"}, [&] { state.add("step", step); }));
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"needs a commit()"}, [&] { state.restore(); }));
  if (size() > 1) {
    EXPECT_TRUE(fails(ErrorCode::Mismatch, {"\"weight\"", "after \"layer\"", "[4, 2]", "[3, 2]"},
                      [&] { state.sync(); }));
    EXPECT_EQ(step, rank());
  }
  state.commit();
  layer->register_parameter("late", torch::zeros({1}));
  EXPECT_TRUE(
      fails(ErrorCode::InvalidUsage, {"have been added", "late"}, [&] { state.restore(); }));
  Tensor meta = torch::empty({1}, at::kMeta);
  state.add("meta", meta);
  EXPECT_TRUE(
      fails(ErrorCode::InvalidArgument, {"\"meta\"", "on cpu or cuda"}, [&] { state.commit(); }));
}

TEST(ElasticRun, SyncsAndCallsItsFunctionOnceInAFixedJob) {
  int step = rank() + 5, resets = 0;
  elastic::State state;
  state.add("step", step);
  state.add_reset_callback([&] { ++resets; });
  EXPECT_EQ(elastic::run(state,
                         [&] {
                           state.commit();
                           state.check_host_updates();
                           return ++step;
                         }),
            6);
  EXPECT_EQ(resets, 0);
  EXPECT_TRUE(fails(ErrorCode::InvalidUsage, {"before run()"},
                    [&] { elastic::run(state, [&] { state.add("resets", resets); }); }));
  EXPECT_TRUE(fails(ErrorCode::Aborted, {"for good"}, [&] {
    elastic::run(state, [] { throw Error(ErrorCode::Aborted, "for good"); });
  }));
}

TEST(ElasticSampler, GoesOnAfterTheRecordedSamplesHoweverFarItWasRead) {
  for (const int samples : {0, 1, 2, 13, 24}) {
    elastic::Sampler sampler(samples, {.seed = 3});
    std::vector<int> uses(samples);
    int repeats = 0;
    while (sampler.size() > 0) {
      sampler.set_epoch(0);
      sampler.reset();
      const std::vector<std::size_t> batch = sampler.next(2).value();
      sampler.next(2);
      const Tensor all =
          allgather(torch::tensor(std::vector<std::int64_t>(batch.begin(), batch.end())));
      EXPECT_EQ(all.numel(), std::ssize(batch) * size());
      EXPECT_EQ(repeats, 0) << "only the last step may have any";
      for (std::int64_t i = 0; i < all.numel(); ++i)
        repeats += uses.at(all[i].item<int>())++ > 0 ? 1 : 0;
      sampler.record_batch(batch.size());

      std::stringstream file;
      torch::serialize::OutputArchive saved;
      torch::serialize::InputArchive loaded;
      sampler.save(saved);
      saved.save_to(file);
      sampler.next_epoch();
      loaded.load_from(file);
      sampler.load(loaded);
    }
    EXPECT_EQ(std::ranges::count(uses, 0), 0);
    EXPECT_LT(repeats, size());
    EXPECT_EQ(sampler.recorded(), samples);
  }
}

}  // namespace
}  // namespace halay::test
