#pragma once

// The workloads of peers/workloads.py, run as peers/measure.py runs them.

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "benchmarks/timing.h"

namespace bench {

/// Float32 tensors that are summed in place.
struct TensorList {
  std::vector<std::int64_t> counts;
};

/// Linear layers with ReLU between them, an MSE loss and SGD.
struct Model {
  int layers;
  std::int64_t width;
  std::int64_t batch;  ///< For each rank.
};

struct Workload {
  std::string name;
  std::variant<TensorList, Model> what;
  int repeats;
};

std::vector<Workload> all_workloads();

/// A workload's figure on this rank: for a list, the microseconds of a sum; for a model, the time
/// of a step over that of the same step with only a barrier. All ranks must call it.
double measure(const Workload& workload, std::optional<std::size_t> overlap_bytes = {});

/// Sums of one list: all tensors submitted and then all waited for, or one MPI_Allreduce each.
/// Each has been run once, and checked.
struct Sums {
  Step with_halay;
  Step with_mpi;  ///< Empty without MPI.
};
Sums make_sums(const std::string& name, const TensorList& list);

/// A step of the model with DistributedOptimizer. All ranks must call it.
Step make_training_step(const Model& model);

/// A backward that does nothing but hand each parameter a gradient, with or without averaging them.
Step make_gradient_step(const TensorList& parameters, bool distributed);

}  // namespace bench
