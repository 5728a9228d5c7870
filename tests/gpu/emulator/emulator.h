#pragma once

// A stand-in for the calls of CUDA and NCCL that Halay makes, and how tests steer it.
//
// It does only what those libraries promise, and as late as they may. A call that breaks one of
// their rules ends the process with "emulated GPU: ..." and the status kViolation.
//
// HALAY_EMULATED_GPUS is the number of GPUs, by default 4, of which CUDA_VISIBLE_DEVICES picks by
// number. HALAY_EMULATED_SEED seeds the delays, and HALAY_EMULATED_NCCL is NCCL's version code.
// HALAY_EMULATED_IN_PROGRESS is the percentage of NCCL's calls that return ncclInProgress and reach
// their stream later under NCCL_COMM_BLOCKING=0, by default 50.

#include <cstdint>
#include <string>

namespace halay::emulator {

inline constexpr int kViolation = 70;

/// How often this process has called the function.
int count_calls(const std::string& function);

/// Of the kinds and sizes of NCCL's calls since the last time, in their order.
std::uint64_t take_hash_of_launches();

/// The bytes that LibTorch's allocator has given out and not got back, and the most since the last
/// time. Only with torch_device.cpp.
struct TorchMemory {
  std::int64_t now, peak;
};
TorchMemory take_torch_memory();

/// Makes one call of the function fail, after `successes` more.
void fail_call(const std::string& function, int successes = 0);

/// What happens to this rank's NCCL kernels from now on.
enum class Network {
  Working,
  Silent,       ///< They never end, and NCCL reports nothing.
  Broken,       ///< They never end, and NCCL reports an asynchronous error.
  Garbled,      ///< They end at once with garbage, and NCCL reports such an error.
  Unreachable,  ///< They are never launched: the call waits to connect to a peer.
};
void set_network(Network network);

/// Changes the thread's device without making a context, as LibTorch's guards can.
void set_device_lazily(int index);

}  // namespace halay::emulator
