#pragma once

#include <memory>

#include "runtime/transport/endpoint.h"

namespace halay::sockets {

/// For a job of `size` ranks on one host, which then needs no network. It listens on an abstract
/// Unix socket, and accepts only processes of this user that know its address.
std::unique_ptr<Endpoint> open_endpoint(int size);

}  // namespace halay::sockets
