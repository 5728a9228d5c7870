#include "launcher/supervise/lost_host.h"

#include <algorithm>
#include <cstdlib>

#include "launcher/base/environment.h"
#include "launcher/base/failure.h"
#include "support/text.h"

namespace halay::launcher {

Duration lost_host_limit() {
  for (const char* name : {"HALAY_LOST_HOST_TIME_SECONDS", "HOROVOD_LOST_HOST_TIME_SECONDS"}) {
    const std::string text = variable(name);
    if (text.empty()) continue;
    char* end = nullptr;
    const double seconds = std::strtod(text.c_str(), &end);
    const bool is_number =
        end != text.c_str() &&
        text.find_first_not_of(" \t\r\n", end - text.c_str()) == std::string::npos;
    if (is_number && seconds >= 0 && seconds <= 1e9)
      return std::chrono::ceil<Duration>(std::chrono::duration<double>(0.75 * seconds));
    throw Failure(kUsage, concat(name, " is ", quote(text),
                                 ", but must be a number of seconds from 0 to 1000000000"));
  }
  return std::chrono::seconds(30);
}

Duration heartbeat_interval(Duration limit) {
  using namespace std::chrono_literals;
  if (limit == 0s) return 3s;
  return std::clamp<Duration>(limit / 10, 10ms, 3s);
}

}  // namespace halay::launcher
