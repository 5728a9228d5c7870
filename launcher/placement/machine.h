#pragma once

// What the kernel says about this host. `root` stands for "/".

#include <filesystem>
#include <optional>
#include <vector>

namespace halay::launcher {

/// How many cores' worth of time this process's cgroups allow, if they set a limit.
std::optional<double> cpu_limit(const std::filesystem::path& root = "/");

struct Gpu {
  std::string bus;        ///< Its PCI address.
  std::vector<int> cpus;  ///< The hardware threads next to it.
};

/// The NVIDIA GPUs in the order in which CUDA will number them, or none if that is not certain.
/// It does not start CUDA, which takes seconds.
std::vector<Gpu> visible_gpus(const std::filesystem::path& root = "/");

}  // namespace halay::launcher
