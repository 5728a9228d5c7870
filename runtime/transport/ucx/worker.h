#pragma once

#include <memory>
#include <string>

#include "runtime/transport/ucx/library.h"

namespace halay::ucx {

/// A message's tag has its sender's rank in these bits, and the transport's tag in the others.
inline constexpr int kSenderShift = 32;
inline constexpr ucp_tag_t kSenderBits = ~ucp_tag_t{0} << kSenderShift;

/// A UCP context with one worker. One thread at a time may use it.
class Worker {
 public:
  /// For a job of `size` ranks. Throws Aborted.
  Worker(int size, bool stays_on_loopback);

  ucp_worker_h get() const { return worker_.get(); }

  /// With `for_network`, one that leaves out UCX's ways within a process or a host.
  std::string address(bool for_network) const;

  /// Readable when there may be progress to make, after ucp_worker_arm().
  int descriptor() const;

 private:
  std::shared_ptr<void> mark_;  // Tells a fork that UCX is in use.
  std::shared_ptr<ucp_context> context_;
  std::shared_ptr<ucp_worker> worker_;
};

}  // namespace halay::ucx
