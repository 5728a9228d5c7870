#pragma once

// No socket here blocks, or is inherited by programs.

#include <sys/socket.h>

#include <string>

#include "launcher/base/descriptor.h"

namespace halay::launcher {

struct Listener {
  Descriptor socket;
  std::string name;  ///< Its port, or its abstract name.
};

/// On a free TCP port of every address. Throws Failure.
Listener listen_on_network();

/// On an abstract Unix socket, which no other host can reach. Throws Failure.
Listener listen_locally(int type);

/// The next connection, or none.
Descriptor accept_from(const Listener& listener);

/// Begins a TCP connection, from the address `source` if one is given. Without a socket, errno says
/// why.
Descriptor start_connecting(const std::string& address, const std::string& port,
                            const std::string& source = {});

/// 0 once it is connected, EINPROGRESS before, or why it has failed.
int connection_error(const Descriptor& socket);

/// Nothing unless a process of this user listens there.
Descriptor connect_locally(const std::string& name);

/// The process at the other end of a Unix socket, as the kernel knows it.
ucred peer_of(const Descriptor& socket);

}  // namespace halay::launcher
