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

void align() {
  halay::allreduce_(torch::zeros({1}), {.name = "align", .op = halay::Sum});
}

// Holds what a step works on. The optimizers go first.
struct Trainer {
  Trainer(std::vector<at::Tensor> all, bool distributed)
      : parameters(std::move(all)), sgd(parameters, 1e-5) {
    if (distributed) optimizer.emplace(sgd);
  }
  void zero_grad() { optimizer ? optimizer->zero_grad() : sgd.zero_grad(); }

  std::vector<at::Tensor> parameters;
  torch::optim::SGD sgd;
  std::optional<halay::DistributedOptimizer> optimizer;
};

}  // namespace

double measure(const Workload& workload) {
  if (const auto* list = std::get_if<TensorList>(&workload.what)) {
    return median_microseconds(make_sums(workload.name, *list).with_halay, workload.repeats);
  }
  const auto& model = std::get<Model>(workload.what);
  const Step together = make_training_step(model, true), alone = make_training_step(model, false);
  std::vector<double> ratios;
  for (int step = 0; step < workload.repeats + 3; ++step) {
    align();
    const double time = microseconds(together);
    ratios.push_back(time / microseconds(alone));
  }
  return median({ratios.begin() + 3, ratios.end()});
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

Step make_training_step(const Model& model, bool distributed) {
  torch::manual_seed(0);
  nn::Sequential net;
  for (int layer = 0; layer < model.layers; ++layer) {
    if (layer > 0) net->push_back(nn::ReLU());
    const nn::Linear linear(model.width, model.width);
    // Keeps a deep stack's gradients out of the slow denormal range.
    nn::init::kaiming_normal_(linear->weight);
    net->push_back(linear);
  }
  const auto trainer = std::make_shared<Trainer>(net->parameters(), distributed);
  torch::manual_seed(halay::rank() + 1);
  const at::Tensor inputs = torch::randn({model.batch, model.width});
  const at::Tensor targets = torch::randn({model.batch, model.width});
  const Step step = [=]() mutable {
    trainer->zero_grad();
    torch::mse_loss(net->forward(inputs), targets).backward();
    trainer->optimizer ? trainer->optimizer->step() : trainer->sgd.step();
  };

  if (!distributed) return step;
  step();
  for (const at::Tensor& parameter : trainer->parameters) {
    if (!parameter.grad().equal(halay::broadcast(parameter.grad(), 0))) {
      throw std::runtime_error(
          c10::str("rank ", halay::rank(), " has other gradients than rank 0"));
    }
  }
  return step;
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
  step();
  for (const at::Tensor& parameter : trainer->parameters) {
    require_all(parameter.grad(), distributed ? (halay::size() + 1) / 2.0 : halay::rank() + 1);
  }
  return step;
}

}  // namespace bench
