#pragma once

#include "torch_ops/optimizer/exchange/exchange.h"

namespace halay::detail {

/// PowerSGD. `context` must outlive it, and have a `low_rank` state.
std::unique_ptr<Exchange> make_low_rank_exchange(const OptimizerContext& context);

}  // namespace halay::detail
