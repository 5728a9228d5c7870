#pragma once

#include <list>

#include "runtime/backends/gpu/gpu.h"
#include "runtime/collectives/operation.h"

namespace halay {

/// The ops that a rank runs for the others while it is in a join. From the negotiation on they are
/// like any other, except that no caller waits for them and their buffers are the runtime's.
class StandIns {
 public:
  /// `gpu` is null in a build without CUDA.
  StandIns(Gpu* gpu, int local_rank) : gpu_(gpu), local_rank_(local_rank) {}

  /// An op for the negotiation to describe.
  Operation& make();

  /// Gives a decided op inputs that change no result, and outputs that nobody reads.
  void equip(Operation& operation) const;

 private:
  Gpu* gpu_;
  int local_rank_;
  std::list<Operation> operations_;
};

}  // namespace halay
