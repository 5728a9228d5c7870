#pragma once

#include <span>

#include "runtime/backends/adasum/level.h"
#include "runtime/backends/backend.h"

namespace halay::adasum {

/// Where the arithmetic runs, between the batches that move its data.
class Processor {
 public:
  virtual ~Processor() = default;

  /// Zeroed memory that is there when `first` runs.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, Batch& first) = 0;

  /// See Level::buckets.
  virtual int buckets() const = 0;

  /// For each tensor: weighs the rows, and then adds up the Dots or, at the root, the result.
  /// That happens after `before`, which is no longer Running, and before `after`.
  virtual void compute(std::span<const Level> tensors, const Batch& before, Batch& after) = 0;
};

std::unique_ptr<Processor> make_cpu_processor();

/// Teaches a back end Adasum, and passes other batches on. Each rank gets one slice of everybody's
/// tensor, one small allreduce for each level of the tree gives the weights, and an allgather
/// spreads the result. So a rank sends what it would in a Sum, and needs memory for one more copy.
std::unique_ptr<Backend> add_to(std::unique_ptr<Backend> inner,
                                std::unique_ptr<Processor> processor, int rank, int size);

}  // namespace halay::adasum
