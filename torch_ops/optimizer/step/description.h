#pragma once

#include "timeline/record/events.h"
#include "torch_ops/optimizer/exchange/exchange.h"

namespace halay::detail {

/// For the timeline's event OPTIMIZER, from which halay-report judges whether another exchange
/// would pay.
timeline::Args describe_optimizer(const OptimizerContext& context, const LocalOptimizer& optimizer,
                                  const Exchange& exchange, std::span<const Parameter> parameters);

}  // namespace halay::detail
