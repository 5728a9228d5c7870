// Takes the place of this folder's other files in a build without UCX's headers.

#include <halay/error.h>

#include "runtime/transport/ucx/ucx_endpoint.h"
#include "support/text.h"

namespace halay::ucx {

std::unique_ptr<Endpoint> open_endpoint(int /*size*/, bool /*is_one_machine*/) {
  throw Error(ErrorCode::Aborted,
              concat("a job on several hosts needs MPI or UCX, but no MPI launcher started this "
                     "one, and Halay was built without UCX.",
                     kNewLine,
                     "Start the job with halayrun, mpirun or srun. Or install UCX (apt install "
                     "libucx-dev, or conda install -c conda-forge ucx) and build Halay again."));
}

LibraryReport describe_library() {
  return {false, "Halay was built without it"};
}

}  // namespace halay::ucx
