#pragma once

#include <algorithm>
#include <string>

#include "launcher/base/strings.h"

namespace halay::launcher {

/// All that a supervisor needs to reach halayrun and to be let in.
struct Ticket {
  std::string job;  ///< No secret. It tells this halayrun from anything else at an address.
  std::string secret;
  std::string local_name;
  std::string port;  ///< Empty for a job on one host.
  StringList addresses;
};

/// How both sides tell a lost host from a cut in the network that heals in time.
///
/// TCP doubles its pause with each packet that it sends in vain, so a connection stays silent long
/// after a cut has healed. Meanwhile the supervisor knocks: it opens a new connection each time.
struct Liveness {
  Duration limit{0};  ///< The longest cut that is survived, or 0 for any.

  Duration heartbeat() const {
    using namespace std::chrono_literals;
    return limit == 0s ? 1s : std::clamp<Duration>(limit / 8, 50ms, 1s);
  }

  Duration between_knocks() const {
    return std::max<Duration>(heartbeat(), std::chrono::milliseconds(500));
  }

  /// Such a cut may begin just before a heartbeat, and end just after a knock, which may then wait
  /// a second for the other side's hardware address.
  bool is_lost(Duration silence) const {
    const Duration slack = heartbeat() + between_knocks() + std::chrono::seconds(1);
    return limit.count() > 0 && silence >= limit + slack;
  }
};

}  // namespace halay::launcher
