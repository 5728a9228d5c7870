#include "torch_ops/c10d/call_site.h"

#include <atomic>

namespace halay::dist {
namespace {

std::atomic<const CallSiteFinder*> call_site_finder = nullptr;

}  // namespace

void set_call_site_finder(const CallSiteFinder* finder) {
  call_site_finder = finder;
}

std::string find_call_site() {
  const CallSiteFinder* finder = call_site_finder;
  return finder != nullptr ? finder->find_place() : "";
}

bool is_in_chaining_hook() {
  const CallSiteFinder* finder = call_site_finder;
  return finder != nullptr && finder->is_in_chaining_hook();
}

}  // namespace halay::dist
