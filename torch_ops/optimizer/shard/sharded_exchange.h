#pragma once

#include "torch_ops/optimizer/exchange/exchange.h"

namespace halay::detail {

/// The arguments must outlive it. Throws InvalidArgument if the optimizer cannot be sharded.
std::unique_ptr<Exchange> make_sharded_exchange(const OptimizerContext& context,
                                                LocalOptimizer& optimizer);

}  // namespace halay::detail
