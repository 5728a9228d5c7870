#include "torch_ops/c10d/call_site.h"

#include <atomic>

namespace halay::dist {
namespace {

std::atomic<CallSite (*)()> call_site_finder = nullptr;

}  // namespace

void set_call_site_finder(CallSite (*finder)()) {
  call_site_finder = finder;
}

CallSite find_call_site() {
  const auto finder = call_site_finder.load();
  return finder != nullptr ? finder() : CallSite{};
}

}  // namespace halay::dist
