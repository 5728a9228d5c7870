#pragma once

#include <memory>
#include <string>

#include "runtime/transport/bootstrap.h"

namespace halay {

/// Rounds up.
std::size_t whole_pages(std::size_t bytes);

/// Tells a file from all others of the host. Empty if there is none at `path`.
std::string identity_of(const std::string& path);

/// Zeroed memory that the ranks of one host share, with a page-aligned region for each. Its file
/// has no name, or loses it as soon as all have opened it, so a crash leaves nothing in /dev/shm.
class Segment {
 public:
  /// Every rank of `host` must call it, and must not use the memory before it knows that no rank
  /// has a problem(). Pages are reserved here, so a full /dev/shm cannot become a SIGBUS later.
  Segment(Bootstrap& host, std::size_t region_bytes);

  /// Why this rank has no memory, or empty.
  const std::string& problem() const { return problem_; }

  std::byte* region(int local_rank) const { return memory_.get() + local_rank * stride_; }

 private:
  void attach(int descriptor, int local_rank);
  bool sees_every_mark(int ranks) const;
  void note_problem(const char* call, int error);

  std::size_t stride_;
  std::size_t bytes_;
  std::shared_ptr<std::byte> memory_;
  std::string problem_;
};

}  // namespace halay
