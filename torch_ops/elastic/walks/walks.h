#pragma once

// What makes up the state of each of LibTorch's objects. Unless a walker loads, none of these
// allocates, except for an optimizer of the user's own.

#include <halay/torch/elastic.h>

#include "torch_ops/elastic/walks/walker.h"

namespace halay::detail {

void walk_module(Walker& walker, torch::nn::Module& module);
void walk_scheduler(Walker& walker, torch::optim::LRScheduler& scheduler);
void walk_scheduler(Walker& walker, torch::optim::ReduceLROnPlateauScheduler& scheduler);

/// With `keeps_state`, a walker that loads changes only the parameters and the options.
void walk_optimizer(Walker& walker, torch::optim::Optimizer& optimizer, bool keeps_state);

/// The sizes in bytes of the tensors on the CPU that the optimizer's next step is likely to add.
std::vector<std::size_t> expected_state(const torch::optim::Optimizer& optimizer);

}  // namespace halay::detail
