#pragma once

#include <nccl.h>

#include <atomic>
#include <functional>
#include <span>
#include <string>

namespace halay::emulator {

/// One call. Unless it is a send or a receive, it must be the same on all ranks but for the
/// buffers.
struct Collective {
  enum class Kind { AllReduce, AllGather, Broadcast, ReduceScatter, Send, Receive };

  struct Terms {
    Kind kind;
    std::size_t count;
    ncclDataType_t type;
    ncclRedOp_t op = ncclSum;
    int root = 0;  ///< Or the peer.
    std::size_t left_in_group = 0;
    bool operator==(const Terms&) const = default;
  };

  Terms terms;
  const std::byte* send;
  std::byte* receive;

  bool is_pairwise() const { return terms.kind >= Kind::Send; }
};

std::size_t size_of(ncclDataType_t type);

/// What NCCL's kernels do: it moves data between the ranks' processes, through memory that they
/// share, and computes as NCCL may. So 16-bit floats round at each step, Min and Max drop a NaN,
/// and the order of a sum depends on the element's position.
class Ring {
 public:
  static ncclUniqueId make_id();

  /// `gpu` is what NCCL would take for the identity of this rank's GPU.
  Ring(const ncclUniqueId& id, int rank, int size, const std::string& gpu);
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring();

  bool is_complete() const;
  bool has_duplicate_gpus() const;

  /// Blocks until the other ranks have done their part, or `stop` is set. False in that case.
  bool run(const Collective& call, const std::atomic<bool>& stop);

  /// The same for a group of sends and receives, which go on side by side.
  bool run_pairwise(std::span<const Collective> calls, const std::atomic<bool>& stop);

  int rank() const { return rank_; }
  int size() const { return size_; }

 private:
  struct Seat;

  bool wait_for_all(std::atomic<std::uint64_t> Seat::* counter,
                    const std::atomic<bool>& stop) const;
  bool transfer(const Collective& call, std::size_t& done);
  void consume(const Collective& call, std::size_t offset, std::size_t bytes) const;

  Seat* seats_;
  int rank_;
  int size_;
  std::uint64_t round_ = 0;
};

}  // namespace halay::emulator
