#pragma once

#include "launcher/base/strings.h"

namespace halay::launcher {

inline constexpr int kMostRanks = 4096;
inline constexpr int kMostSlots = 1'000'000;

struct Host {
  /// A name of letters, digits, '.', '_' and '-' that starts with no '-', or an IPv6 address in
  /// its shortest form. So it is neither shell code nor an option.
  std::string name;
  int slots = 1;

  bool operator==(const Host&) const = default;
};

/// Throws Failure unless `text` can be the name of a Host. Brackets around IPv6 are taken off.
std::string host_name(std::string_view text);

/// The argument of -H: "a:2,b:4". Each mention of a host is an entry of its own.
std::vector<Host> parse_host_list(const std::string& list);

/// An entry for each line in the form of a hostfile's. A Failure starts with `place` and the line's
/// number.
std::vector<Host> parse_host_lines(std::string_view text, const std::string& place,
                                   int default_slots);

/// What read_text gave for the file `path`. A Failure names the file and the line.
std::vector<Host> parse_hostfile(std::string_view text, const std::string& path);

/// The hosts of the Slurm allocation that this process is in, with their tasks as slots, or none.
std::vector<Host> slurm_hosts();

/// "a[01-03,7],b" as single names. Throws Failure.
StringList expand_node_list(std::string_view list);

}  // namespace halay::launcher
