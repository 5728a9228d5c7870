#include "runtime/backends/gpu/cuda/choice.h"

#include <halay/error.h>

#include <algorithm>
#include <map>

#include "support/language.h"
#include "support/text.h"

namespace halay::cuda {
namespace {

// Earlier ones keep a call that is in progress in its thread's own storage, while here any thread
// that waits may go on with it.
constexpr int kOldestNccl = 22700;

// Why NCCL cannot be used, and what to do about it.
struct Obstacle {
  std::string what{};
  std::string fix{};
};

std::vector<int> ranks_with_version(std::span<const GpuInfo> gpus, int version) {
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(gpus); ++rank) {
    if (gpus[rank].nccl_version == version) ranks.push_back(rank);
  }
  return ranks;
}

Obstacle find_bad_library(std::span<const GpuInfo> gpus) {
  const auto [oldest, newest] = std::ranges::minmax(gpus, {}, &GpuInfo::nccl_version);
  const auto where = [&](const GpuInfo& gpu) {
    return format_ranks(ranks_with_version(gpus, gpu.nccl_version));
  };
  if (oldest.nccl_version == 0) {
    return {
        "Halay was built without NCCL" + (newest.nccl_version == 0 ? "" : " on " + where(oldest)),
        "Build it with -DHALAY_NCCL=ON"};
  }
  const std::string found =
      concat("NCCL is ", format_nccl_version(oldest.nccl_version), " on ", where(oldest));
  if (oldest.nccl_version < kOldestNccl) return {found, "Install NCCL 2.27 or later"};
  if (oldest.nccl_version == newest.nccl_version) return {};
  return {concat(found, ", but ", format_nccl_version(newest.nccl_version), " on ", where(newest)),
          "Install one version everywhere"};
}

Obstacle find_shared_gpu(std::span<const GpuInfo> gpus, const Tree& tree) {
  Obstacle first;
  int shared = 0;
  for (int host = 0; host < tree.host_count(); ++host) {
    const std::vector<int>& local = tree.ranks_of(host);
    std::map<Uuid, std::vector<int>> users;
    for (const int rank : local) users[gpus[rank].uuid].push_back(rank);
    for (const int rank : local) {
      const GpuInfo& gpu = gpus[rank];
      const std::vector<int>& ranks = users[gpu.uuid];
      if (ranks.size() == 1 || ranks.front() != rank || ++shared > 1) continue;
      first.what =
          concat(tree.describe(ranks), " share GPU ", gpu.index, " (", format_uuid(gpu.uuid), ")");
      first.fix = gpu.visible >= std::ssize(local)
                      ? concat("Rank ", rank, " sees ", gpu.visible,
                               " GPUs: put each rank's model and tensors on ",
                               spell(program_language(), "device()"))
                      : concat("That host has ", local.size(), " ranks, and rank ", rank, " sees ",
                               gpu.visible, gpu.visible == 1 ? " GPU" : " GPUs",
                               ": start one rank for each GPU, check CUDA_VISIBLE_DEVICES");
    }
  }
  if (shared > 1) first.what += concat(", one of ", shared, " shared GPUs");
  return first;
}

}  // namespace

Choice choose(std::span<const GpuInfo> gpus, const Tree& tree, GpuOperations wanted) {
  if (wanted == GpuOperations::Host) return {.nccl = false, .warning = {}};
  const Obstacle library = find_bad_library(gpus), sharing = find_shared_gpu(gpus, tree);
  if (wanted == GpuOperations::Nccl) {
    if (!library.what.empty()) {
      throw Error(ErrorCode::Aborted, concat("HALAY_GPU_OPERATIONS is \"nccl\", but ", library.what,
                                             ". ", library.fix, '.'));
    }
    // NCCL has the last word, since it can be told that the ranks are on different hosts.
    if (sharing.what.empty()) return {.nccl = true, .warning = {}};
    return {.nccl = true,
            .warning = concat(sharing.what, ", which NCCL refuses by default.", kNewLine,
                              sharing.fix, ", or set HALAY_GPU_OPERATIONS=host.")};
  }

  std::string warning;
  for (const Obstacle& obstacle : {sharing, library}) {
    if (obstacle.what.empty()) continue;
    warning += concat(warning.empty() ? "" : kNewLine, obstacle.what,
                      ", so GPU tensors go through pinned host memory, which is slow.", kNewLine,
                      obstacle.fix, ", or set HALAY_GPU_OPERATIONS=host if this is intended.");
  }
  return {.nccl = warning.empty(), .warning = warning};
}

std::string format_uuid(const Uuid& uuid) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string text = "GPU";
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    if (i == 0 || (i >= 4 && i <= 10 && i % 2 == 0)) text += '-';
    text += {kHex[uuid[i] >> 4], kHex[uuid[i] & 15]};
  }
  return text;
}

std::string format_nccl_version(int version) {
  const int major = version < 10000 ? 1000 : 10000;  // The minor has had two digits since 2.9.
  return concat(version / major, '.', version % major / 100, '.', version % 100);
}

}  // namespace halay::cuda
