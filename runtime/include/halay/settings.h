#pragma once

#include <chrono>
#include <cstddef>
#include <string>

namespace halay {

enum class CpuOperations { Shm, Mpi };
enum class GpuOperations { Auto, Nccl, Host };
enum class Simd { Auto, Baseline, Avx2, Avx512 };
enum class LogLevel { Info, Warning, Error };

/// Every setting of the runtime. Each is read from HALAY_<NAME>, or else from HOROVOD_<NAME>.
/// All ranks must have the same values, except for the last three.
struct Settings {
  /// TIMELINE: the file in which rank 0 collects the trace of all ranks. Empty for none.
  std::string timeline{};
  /// TIMELINE_MAX_BYTES: the size at which the trace stops growing.
  std::size_t timeline_max_bytes = std::size_t{64} << 20;
  /// FUSION_THRESHOLD: the most bytes of tensors that share one batch. 0 turns fusion off.
  std::size_t fusion_threshold = std::size_t{32} << 20;
  /// CHUNK_BYTES: the size of the pieces in which CPU batches move. 0 lets the runtime choose.
  std::size_t chunk_bytes = 0;
  /// CACHE_CAPACITY: how many idle names are remembered. 0 turns the cache off.
  std::size_t cache_capacity = 32768;
  /// CPU_OPERATIONS: "shm" uses shared memory within a host and MPI between hosts; "mpi" only MPI.
  CpuOperations cpu_operations = CpuOperations::Shm;
  /// STALL_CHECK_TIME_SECONDS: an op that has waited this long is reported. 0 for never.
  std::chrono::duration<double> stall_check_time{60};
  /// STALL_SHUTDOWN_TIME_SECONDS: an op that has waited this long fails. 0 for never.
  std::chrono::duration<double> stall_shutdown_time{1800};
  /// STALL_CHECK_DISABLE: no stall reports, no timeout and no watch for lost hosts.
  bool stall_check_disable = false;
  /// LOST_HOST_TIME_SECONDS: a host that has been cut off this long is lost. 0 for never.
  std::chrono::duration<double> lost_host_time{30};
  /// GPU_OPERATIONS: "nccl", "host" (through pinned memory), or "auto" for NCCL where it can work.
  GpuOperations gpu_operations = GpuOperations::Auto;

  /// HOST_ID: ranks with different ids count as different hosts, even on one machine.
  std::string host_id{};
  /// SIMD: "auto", "baseline" (SSE2 or NEON), "avx2" or "avx512". All give the same bits.
  Simd simd = Simd::Auto;
  /// LOG_LEVEL: "info", "warning" or "error". Messages go to the standard error.
  LogLevel log_level = LogLevel::Warning;

  /// The defaults, overridden by the environment. Throws InvalidSetting, naming the variable.
  static Settings from_environment();
};

}  // namespace halay
