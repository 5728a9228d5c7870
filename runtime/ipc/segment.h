#pragma once

#include <memory>
#include <string>

#include "runtime/transport/mpi/communicator.h"

namespace halay {

/// Zeroed memory that the ranks of one host share, with a page-aligned region for each. Its file
/// has no name, or loses it as soon as all have opened it, so a crash leaves nothing in /dev/shm.
class Segment {
 public:
  /// Every rank of `host` must call it, and must not use the memory before it knows that no rank
  /// has a problem(). Pages are reserved here, so a full /dev/shm cannot become a SIGBUS later.
  Segment(const mpi::Communicator& host, std::size_t region_bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  /// Why this rank has no memory, or empty.
  const std::string& problem() const { return problem_; }

  std::byte* region(int local_rank) const { return memory_ + local_rank * stride_; }

 private:
  int open_named(const mpi::Communicator& host);
  void attach(int descriptor, int local_rank);
  bool sees_every_mark(int ranks) const;
  void note_problem(const char* call, int error);

  std::size_t stride_;
  std::size_t bytes_;
  std::byte* memory_ = nullptr;
  std::string problem_;
};

/// LLVM's OpenMP, which LibTorch may use, keeps a file in /dev/shm only to notice a second copy of
/// itself, and leaves it there when a rank is killed. This unlinks this process's, if it has come.
void unlink_openmp_marker();

}  // namespace halay
