#include "runtime/transport/start_wait.h"

#include <halay/error.h>
#include <halay/hooks.h>

#include <algorithm>
#include <cmath>
#include <thread>
#include <utility>

#include "runtime/core/launch_environment.h"
#include "runtime/core/log.h"
#include "support/text.h"

namespace halay {

std::chrono::milliseconds start_limit(const Settings& settings) {
  constexpr std::chrono::duration<double> kNoLimit = std::chrono::days(365);
  const bool has_limit = !settings.stall_check_disable && settings.stall_shutdown_time.count() > 0;
  return std::chrono::ceil<std::chrono::milliseconds>(
      has_limit ? std::min(settings.stall_shutdown_time, kNoLimit) : kNoLimit);
}

StartWait::StartWait(int rank, std::chrono::milliseconds limit, const Settings& settings,
                     std::function<void()> check)
    : rank_(rank),
      limit_(limit),
      between_warnings_(settings.stall_check_disable ? Seconds(0) : settings.stall_check_time),
      log_level_(settings.log_level),
      check_(std::move(check)) {}

void StartWait::until(const std::function<bool()>& is_done,
                      const std::function<std::string()>& awaited,
                      const std::function<void(Duration)>& sleep) {
  using namespace std::chrono_literals;
  const auto describe = [&] {
    return concat("the start of rank ", rank_, " (", machine_name(), ") has waited ",
                  format_number(std::round(waited_.count() * 10) / 10), " s for ", awaited(), '.');
  };
  const Clock::time_point begin = Clock::now();
  for (Clock::time_point before = begin; !is_done();) {
    if (const InterruptionCheck check = interruption_check()) check();
    if (check_) check_();
    // Time in which this process was suspended does not count.
    const Clock::time_point now = Clock::now();
    waited_ += std::min<Duration>(now - std::exchange(before, now), 2s);
    if (waited_ >= limit_) throw Error(ErrorCode::Timeout, describe() + " Giving up.");
    if (between_warnings_ > 0s && waited_ - last_warning_ >= between_warnings_) {
      last_warning_ = waited_;
      log(log_level_, LogLevel::Warning, describe());
    }
    // Longer than in an op, since all ranks may be asking one server.
    const Duration pause = std::clamp<Duration>((now - begin) / 16, 200us, 50ms);
    if (sleep) {
      sleep(pause);
    } else {
      std::this_thread::sleep_for(pause);
    }
  }
}

}  // namespace halay
