#pragma once

#include "runtime/backend.h"
#include "runtime/mpi/communicator.h"

namespace halay {

/// The back end for CUDA buffers, or null in a build without NCCL. No device is touched before the
/// first CUDA op, so it also works on a machine without a driver.
std::unique_ptr<DeviceBackend> make_nccl_backend(mpi::Communicator members,
                                                 timeline::Recorder* recorder);

}  // namespace halay
