#include "timeline/record/link.h"

#include <algorithm>
#include <fstream>

namespace halay::timeline {
namespace {

// 0 if the file has none.
std::int64_t read_number_in(const std::filesystem::path& file) {
  std::int64_t number = 0;
  std::ifstream(file) >> number;
  return number;
}

}  // namespace

LinkFinder::LinkFinder(std::filesystem::path interfaces)
    : interfaces_(std::move(interfaces)), first_(read()) {}

std::map<std::string, LinkFinder::Traffic> LinkFinder::read() const {
  std::map<std::string, Traffic> traffic;
  std::error_code error;
  for (std::filesystem::directory_iterator each(interfaces_, error), end; !error && each != end;
       each.increment(error)) {
    const std::filesystem::path& folder = each->path();
    if (folder.filename() == "lo") continue;
    traffic[folder.filename()] = {read_number_in(folder / "statistics/tx_bytes"),
                                  read_number_in(folder / "statistics/rx_bytes")};
  }
  return traffic;
}

void LinkFinder::describe(Args& args) const {
  std::string busiest;
  std::int64_t most = 0;
  for (const auto& [name, now] : read()) {
    const auto before = first_.find(name);
    if (before == first_.end()) continue;
    const std::int64_t bytes =
        std::max(now.sent - before->second.sent, now.received - before->second.received);
    if (bytes <= most) continue;
    most = bytes;
    busiest = name;
  }
  if (busiest.empty()) return;
  args.add("link", busiest).add("link_bytes", most);
  if (const std::int64_t speed = read_number_in(interfaces_ / busiest / "speed"); speed > 0)
    args.add("link_mbits", speed);
}

}  // namespace halay::timeline
