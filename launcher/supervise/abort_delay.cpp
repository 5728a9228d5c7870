#include "launcher/supervise/abort_delay.h"

#include <algorithm>
#include <utility>

#include "runtime/core/launch_environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// From "[host:pid] Signal: Segmentation fault (11)".
std::optional<int> find_crash_signal(std::string_view text) {
  const std::size_t at = text.find("] Signal: ");
  if (at == std::string_view::npos) return std::nullopt;
  const StringList parts = split(text.substr(at, text.find('\n', at) - at), "()");
  return whole_number(parts.back());
}

}  // namespace

void AbortDelay::impose() {
  is_imposed_ = !any_is_set({"OMPI_MCA_opal_abort_delay", "OMPI_MCA_mpi_abort_delay"});
  if (is_imposed_)
    setenv("OMPI_MCA_opal_abort_delay", std::to_string(kAbortDelay.count()).c_str(), 1);
}

std::optional<StringList> AbortDelay::take_notice(std::string& text) {
  if (!is_imposed_ || text.empty()) return std::nullopt;
  has_crashed_ |= text.find("*** Process received signal ***") != std::string::npos;
  if (has_crashed_ && !signal_) signal_ = find_crash_signal(text);
  const std::string notice =
      concat("] Delaying for ", kAbortDelay.count(), " seconds before aborting\n");
  const std::size_t at = text.find(notice);
  if (at == std::string::npos) return std::nullopt;
  const std::size_t begin = std::min(text.rfind('[', at), at);
  text.erase(begin, at + notice.size() - begin);
  has_crashed_ = false;
  const std::optional<int> signal = std::exchange(signal_, std::nullopt);
  return signal ? StringList{"crashed", std::to_string(*signal)} : StringList{"aborting"};
}

}  // namespace halay::launcher
