#include "runtime/transport/fabric.h"

#include <fstream>
#include <set>
#include <sstream>
#include <string>
#include <vector>

#include "support/environment.h"

namespace halay {
namespace {

// Nothing if there is no such folder.
std::vector<std::filesystem::path> entries_of(const std::filesystem::path& folder) {
  std::error_code missing;
  return {std::filesystem::directory_iterator(folder, missing), {}};
}

bool has_active_port(const std::filesystem::path& card) {
  for (const std::filesystem::path& port : entries_of(card / "ports")) {
    std::string number, state;
    std::ifstream(port / "state") >> number >> state;
    if (state == "ACTIVE") return true;
  }
  return false;
}

// Whether the variable lists transports, of which only TCP reaches another machine.
bool lists_only_tcp(const char* name) {
  const std::set<std::string> slow_or_local{"tcp", "self", "sm", "shm", "vader", "posix", "cma"};
  std::istringstream list(variable(name));
  bool is_set = false;
  for (std::string item; std::getline(list, item, ',');) {
    if (!slow_or_local.contains(item) && item.find("cuda") == std::string::npos) return false;
    is_set = true;
  }
  return is_set && !variable(name).starts_with('^');
}

}  // namespace

bool has_fast_fabric(const std::filesystem::path& devices) {
  bool has_card = !entries_of(devices / "cxi").empty();
  for (const std::filesystem::path& card : entries_of(devices / "infiniband"))
    has_card |= has_active_port(card);
  return has_card && !lists_only_tcp("UCX_TLS") &&
         !(variable("OMPI_MCA_pml") == "ob1" && lists_only_tcp("OMPI_MCA_btl"));
}

}  // namespace halay
