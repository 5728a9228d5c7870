#pragma once

#include <halay/settings.h>

#include <array>
#include <span>

#include "runtime/core/tree.h"

namespace halay::cuda {

using Uuid = std::array<unsigned char, 16>;

/// What a rank tells the others about its GPU, as plain bytes.
struct GpuInfo {
  Uuid uuid;
  int index;         ///< Ranks may number one GPU differently, so only the UUID identifies it.
  int visible;       ///< How many GPUs the rank sees.
  int nccl_version;  ///< As ncclGetVersion gives it; 0 in a build without NCCL.
};

struct Choice {
  bool nccl;            ///< Or else through the hosts' memory.
  std::string warning;  ///< For one rank to print. May be empty.
};

/// How a job moves GPU tensors, given all ranks' gpus. Throws Aborted if `wanted` cannot be had.
Choice choose(std::span<const GpuInfo> gpus, const Tree& tree, GpuOperations wanted);

/// As nvidia-smi prints it.
std::string format_uuid(const Uuid& uuid);

/// "2.28.9".
std::string format_nccl_version(int version);

}  // namespace halay::cuda
