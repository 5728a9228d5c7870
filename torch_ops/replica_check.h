#pragma once

#include <halay/torch/replicas.h>

namespace halay::detail {

struct Replica {
  std::string name;
  at::Tensor tensor;
};

/// What check_replicas() would throw, or nothing.
std::string compare_replicas(const std::vector<Replica>& replicas, const ReplicaOptions& options);

}  // namespace halay::detail
