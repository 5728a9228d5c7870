#pragma once

// The blocking custom ops, called through LibTorch's dispatcher, with their schemas' arguments.

#include <halay/torch/collectives.h>

#include "torch_ops/launch.h"

namespace halay::dispatch {

at::Tensor allreduce(const at::Tensor& tensor, std::string_view name, std::int64_t op,
                     double prescale, double postscale);
void allreduce_(const at::Tensor& tensor, std::string_view name, std::int64_t op, double prescale,
                double postscale);
at::Tensor broadcast(const at::Tensor& tensor, std::int64_t root, std::string_view name);
void broadcast_(const at::Tensor& tensor, std::int64_t root, std::string_view name);
at::Tensor allgather(const at::Tensor& tensor, std::string_view name);

/// The call that an allreduce's arguments stand for. Throws InvalidArgument for an unknown op.
detail::Call allreduce_call(std::string_view name, std::int64_t op, double prescale,
                            double postscale);

}  // namespace halay::dispatch
