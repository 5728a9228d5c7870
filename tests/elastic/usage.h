#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <set>
#include <sstream>
#include <string>

#include "runtime/core/processes.h"

namespace halay::test {

/// What a process holds, as /proc shows it.
struct Usage {
  std::int64_t memory_kib = 0;  ///< Its own pages, without those of files.
  std::int64_t descriptors = 0, threads = 0, mappings = 0;
  std::int64_t shared_files = 0;  ///< Of /dev/shm, open or mapped.

  friend std::ostream& operator<<(std::ostream& out, const Usage& usage) {
    return out << usage.memory_kib << " KiB, " << usage.descriptors << " descriptors, "
               << usage.threads << " threads, " << usage.mappings << " mappings, "
               << usage.shared_files << " files in /dev/shm";
  }
};

inline Usage usage_of(pid_t pid) {
  const std::string status = process_file(pid, "status");
  const auto number_after = [&](const std::string& label) {
    return std::stoll(status.substr(status.find(label) + label.size()));
  };
  Usage usage{.memory_kib = number_after("RssAnon:"), .threads = number_after("Threads:")};
  std::set<std::string> shared;
  const auto note_file = [&](const std::string& text) {
    const std::size_t at = text.find("/dev/shm/");
    if (at != std::string::npos) shared.insert(text.substr(at));
  };
  for (const OpenFile& file : open_files_of(pid)) {
    ++usage.descriptors;
    note_file(file.target);
  }
  std::istringstream maps(process_file(pid, "maps"));
  for (std::string line; std::getline(maps, line); ++usage.mappings) note_file(line);
  usage.shared_files = std::ssize(shared);
  return usage;
}

}  // namespace halay::test
