#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/transport/descriptors.h"
#include "runtime/transport/transport.h"

namespace halay::sockets {

/// Over a nonblocking stream socket to each other rank. `sockets` and `hosts` are by rank.
std::shared_ptr<Transport> make_transport(int rank, std::vector<OwnedDescriptor> sockets,
                                          std::vector<std::string> hosts);

}  // namespace halay::sockets
