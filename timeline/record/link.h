#pragma once

#include <filesystem>
#include <map>

#include "timeline/record/events.h"

namespace halay::timeline {

/// Finds the network interface that carries the job's data. MPI and UCX choose theirs without
/// saying which, so it is the one that has carried most.
class LinkFinder {
 public:
  /// Takes the first reading. `interfaces` has a folder for each, as in sysfs.
  explicit LinkFinder(std::filesystem::path interfaces = "/sys/class/net");

  /// Adds that interface's name, its bytes since the first reading and, if it has one, its speed.
  void describe(Args& args) const;

 private:
  struct Traffic {
    std::int64_t sent = 0, received = 0;
  };

  std::map<std::string, Traffic> read() const;

  std::filesystem::path interfaces_;
  std::map<std::string, Traffic> first_;
};

}  // namespace halay::timeline
