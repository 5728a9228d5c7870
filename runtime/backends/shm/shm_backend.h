#pragma once

#include <array>
#include <deque>
#include <vector>

#include "runtime/backends/backend.h"
#include "runtime/backends/chunks.h"
#include "runtime/backends/shm/stripe.h"
#include "runtime/backends/shm/striping.h"
#include "runtime/ipc/host_memory.h"

namespace halay {

/// Collectives through the memory that the ranks of a host share.
///
/// A large batch is cut into a range for each Stripe, and a small one goes through the first. One
/// thread steps the stripes in turns, or a waiting caller's compute threads step them at once.
/// Other ranks cannot tell which, so each decides for itself, and at every call.
class ShmBackend final : public Backend {
 public:
  /// For each stripe.
  static std::size_t region_bytes(std::size_t chunk_bytes, int ranks) {
    return Stripe::region_bytes(chunk_bytes, ranks);
  }

  ShmBackend(HostMemory memory, Reducer reducer, std::size_t chunk_bytes, Striping striping = {});

  std::string_view name() const override { return "SHM"; }
  void start(Batch& batch) override;
  bool progress() override;
  bool needs_polling() const override { return false; }

 private:
  struct Started {
    Batch* batch;
    int stripes;                                              // It uses the first so many,
    std::array<std::uint64_t, Striping::kMostStripes> place;  // and has this place in each.
  };

  bool is_unfinished(const Started& started, int stripe) const {
    return stripes_[stripe].finished() <= started.place[stripe];
  }

  int stripes_of(const Batch& batch) const;
  bool step_in_turns();
  bool step_with_compute_threads();
  bool step_share(const Started& started, int thread, int threads, Clock::time_point deadline);
  void finish_batches();

  std::size_t chunk_bytes_;
  int ranks_;
  int cores_;
  std::vector<Stripe> stripes_;
  std::size_t turn_ = 0;
  std::deque<Started> started_;
};

}  // namespace halay
