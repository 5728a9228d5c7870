#pragma once

// All that the rest of the runtime knows of UCX.

#include <memory>

#include "runtime/transport/endpoint.h"
#include "runtime/transport/library_report.h"

namespace halay::ucx {

/// For a job of `size` ranks on several hosts. Loads UCX, and throws Aborted if that fails. With
/// `is_one_machine` the hosts are pretended, and the traffic stays on loopback.
std::unique_ptr<Endpoint> open_endpoint(int size, bool is_one_machine);

/// The library that open_endpoint() would use. It loads UCX for a moment.
LibraryReport describe_library();

}  // namespace halay::ucx
