#pragma once

// An optimizer's state and options as bytes, for any kind that has save() and load().

#include <halay/torch/replicas.h>

#include <string>
#include <string_view>

namespace halay::detail {

/// Throws InvalidArgument if the optimizer's save() fails.
std::string save_checkpoint(torch::optim::Optimizer& optimizer);

/// Puts each parameter's state on that parameter's device.
void load_checkpoint(std::string_view bytes, torch::optim::Optimizer& optimizer);

/// Loads only the options of the groups.
void load_options(std::string_view bytes, torch::optim::Optimizer& optimizer);

}  // namespace halay::detail
