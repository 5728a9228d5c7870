#include "launcher/supervise/lost_host.h"

#include <halay/error.h>

#include <algorithm>

#include "launcher/base/environment.h"
#include "launcher/base/failure.h"
#include "runtime/core/settings_table.h"

namespace halay::launcher {

Duration lost_host_limit() {
  for (const char* name : {"HALAY_LOST_HOST_TIME_SECONDS", "HOROVOD_LOST_HOST_TIME_SECONDS"}) {
    const std::string text = variable(name);
    if (text.empty()) continue;
    try {
      check_setting("LOST_HOST_TIME_SECONDS", text, name);
    } catch (const Error& error) {
      throw Failure(kUsage, error.reason());
    }
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(0.75 * std::stod(text)));
  }
  return std::chrono::seconds(30);
}

Duration heartbeat_interval(Duration limit) {
  using namespace std::chrono_literals;
  if (limit == 0s) return 3s;
  return std::clamp<Duration>(limit / 10, 10ms, 3s);
}

}  // namespace halay::launcher
