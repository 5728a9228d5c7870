#pragma once

#include <cstdint>
#include <locale>
#include <span>
#include <sstream>
#include <string>
#include <vector>

namespace halay {

/// Goes on with a message on the next line, below what follows "halay: ".
inline constexpr std::string_view kNewLine = "\n       ";

/// The parts, streamed one after another. Cold, so that a check does not pay for its message.
template <typename... Parts>
[[gnu::cold, gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// In double quotes, with quotes and control characters escaped, so that it stays on one line.
std::string quote(std::string_view text);

/// FNV-1a, since std::hash may differ between the builds on two hosts.
std::uint64_t hash_of(std::string_view name);

/// The shortest digits that give `value` back.
std::string format_number(double value);

/// "rank 2" or "ranks 0-1, 3".
std::string format_ranks(std::vector<int> ranks);

/// "[128, 784]". A negative extent, which stands for any, shows as "*".
std::string format_shape(std::span<const std::int64_t> shape);

/// A value, and ranks that have it.
struct Opinion {
  std::string value;
  std::vector<int> ranks;
};

/// "rank 2 has shape [128], ranks 0-1 have [256]" for the label "shape", or nothing if all agree.
std::string describe_disagreement(std::string_view label, const std::vector<Opinion>& opinions);

}  // namespace halay
