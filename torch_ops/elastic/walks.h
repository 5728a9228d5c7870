#pragma once

// What makes up the state of each of LibTorch's objects. Unless a walker loads, none of these
// allocates, except for an optimizer of the user's own.

#include <halay/torch/elastic.h>

#include "torch_ops/elastic/walker.h"

namespace halay::detail {

void walk_module(Walker& walker, torch::nn::Module& module);
void walk_optimizer(Walker& walker, torch::optim::Optimizer& optimizer);
void walk_scheduler(Walker& walker, torch::optim::LRScheduler& scheduler);
void walk_scheduler(Walker& walker, torch::optim::ReduceLROnPlateauScheduler& scheduler);

}  // namespace halay::detail
