#include "benchmarks/workloads.h"

#include <halay/torch.h>

#include "benchmarks/bare_mpi.h"

namespace bench {
namespace {

namespace nn = torch::nn;

void require_all(const at::Tensor& tensor, double value) {
  const auto [least, most] = tensor.aminmax();
  if (std::max(value - least.item<double>(), most.item<double>() - value) <= value * 1e-6) return;
  throw std::runtime_error(c10::str("rank ", halay::rank(), " got a wrong sum"));
}

// Holds what a step works on. The optimizers go first.
struct Trainer {
  Trainer(std::vector<at::Tensor> all, bool distributed,
          const halay::OptimizerOptions& options = {})
      : parameters(std::move(all)), sgd(parameters, 1e-5) {
    if (distributed) optimizer.emplace(sgd, options);
  }
  void zero_grad() { optimizer ? optimizer->zero_grad() : sgd.zero_grad(); }

  std::vector<at::Tensor> parameters;
  torch::optim::SGD sgd;
  std::optional<halay::DistributedOptimizer> optimizer;
};

nn::Sequential make_net(const Model& model) {
  torch::manual_seed(0);
  nn::Sequential net;
  for (int layer = 0; layer < model.layers; ++layer) {
    if (layer > 0) net->push_back(nn::ReLU());
    const nn::Linear linear(model.width, model.width);
    // Keeps a deep stack's gradients out of the slow denormal range.
    nn::init::kaiming_normal_(linear->weight);
    net->push_back(linear);
  }
  return net;
}

class Training {
 public:
  Training(const Model& model, bool distributed, const halay::OptimizerOptions& options = {})
      : net_(make_net(model)), trainer_(net_->parameters(), distributed, options) {
    torch::manual_seed(halay::rank() + 1);
    inputs_ = torch::randn({model.batch, model.width});
    targets_ = torch::randn({model.batch, model.width});
  }

  void step() {
    trainer_.zero_grad();
    torch::mse_loss(net_->forward(inputs_), targets_).backward();
    if (trainer_.optimizer) {
      trainer_.optimizer->step();
    } else {
      halay::barrier();  // So the wait for the slower rank counts on both sides.
      trainer_.sgd.step();
    }
  }

  // Each rank has data of its own, so any step that was not averaged shows.
  void require_same_weights() const {
    for (const at::Tensor& parameter : trainer_.parameters) {
      if (parameter.equal(halay::broadcast(parameter.detach(), 0))) continue;
      throw std::runtime_error(c10::str("rank ", halay::rank(), " has other weights than rank 0"));
    }
  }

 private:
  nn::Sequential net_;
  Trainer trainer_;
  at::Tensor inputs_, targets_;
};

}  // namespace

double measure(const Workload& workload, std::optional<std::size_t> overlap_bytes) {
  if (const auto* list = std::get_if<TensorList>(&workload.what)) {
    return median_microseconds(make_sums(workload.name, *list).with_halay, workload.repeats);
  }
  const auto& model = std::get<Model>(workload.what);
  Training unaveraged(model, false), averaged(model, true, {.overlap_bytes = overlap_bytes});
  // The first step of a turn brings the model back into the caches.
  const auto turn_of = [steps = std::max(workload.repeats / 6, 1)](Training& training) {
    training.step();
    return microseconds([&] {
      for (int step = 0; step < steps; ++step) training.step();
    });
  };
  std::vector<double> ratios(std::min(workload.repeats, 21));
  for (double& ratio : ratios) {
    const double baseline = turn_of(unaveraged);
    ratio = turn_of(averaged) / baseline;
  }
  averaged.require_same_weights();
  return median(ratios);
}

Sums make_sums(const std::string& name, const TensorList& list) {
  struct Item {
    at::Tensor tensor;
    halay::AllreduceOptions options;
  };
  const auto items = std::make_shared<std::vector<Item>>();
  for (const std::int64_t count : list.counts) {
    items->push_back({torch::empty({count}), {c10::str(name, '.', items->size()), halay::Sum}});
  }

  Sums sums;
  sums.with_halay = [items] {
    std::vector<halay::Handle> handles;
    handles.reserve(items->size());
    for (const Item& item : *items) {
      handles.push_back(halay::allreduce_async_(item.tensor, item.options));
    }
    for (const halay::Handle& handle : handles) halay::synchronize(handle);
  };
  if (mpi::is_running()) {
    sums.with_mpi = [items] {
      for (const Item& item : *items) {
        mpi::sum(item.tensor.data_ptr(), item.tensor.nbytes(), halay::DataType::Float32);
      }
    };
  }
  for (const Step& sum : {sums.with_mpi, sums.with_halay}) {
    if (!sum) continue;
    for (const Item& item : *items) item.tensor.fill_(halay::rank() + 1);
    sum();
    for (const Item& item : *items)
      require_all(item.tensor, halay::size() * (halay::size() + 1) / 2.0);
  }
  return sums;
}

Step make_training_step(const Model& model) {
  return [training = std::make_shared<Training>(model, true)] { training->step(); };
}

Step make_gradient_step(const TensorList& parameters, bool distributed) {
  std::vector<at::Tensor> all, gradients;
  for (const std::int64_t count : parameters.counts) {
    all.push_back(torch::zeros({count}, torch::requires_grad()));
    gradients.push_back(torch::full({1}, halay::rank() + 1.0).expand({count}));
  }
  const auto trainer = std::make_shared<Trainer>(std::move(all), distributed);
  const Step step = [trainer, gradients] {
    trainer->zero_grad();
    torch::autograd::backward(trainer->parameters, gradients);
    if (trainer->optimizer) trainer->optimizer->synchronize();
  };
  for (int i = 0; i < 3; ++i) {  // The optimizer may take another way after its first step.
    step();
    for (const at::Tensor& parameter : trainer->parameters) {
      require_all(parameter.grad(), distributed ? (halay::size() + 1) / 2.0 : halay::rank() + 1);
    }
  }
  return step;
}

}  // namespace bench
