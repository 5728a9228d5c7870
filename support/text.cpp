#include "support/text.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace halay {

std::string quote(std::string_view text) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string out = "\"";
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    if (byte < 0x20 || byte == 0x7f) {
      out += {'\\', 'x', kHex[byte >> 4], kHex[byte & 15]};
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  return out + '"';
}

std::uint64_t hash_of(std::string_view name) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char c : name) hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  return hash;
}

std::string format_number(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr};
}

std::string format_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    out += concat(first > 0 ? ", " : "", ranks[first]);
    if (last > first) out += concat('-', ranks[last]);
    first = last + 1;
  }
  return out;
}

std::string format_shape(std::span<const std::int64_t> shape) {
  std::string out = "[";
  for (const std::int64_t extent : shape) {
    if (out.size() > 1) out += ", ";
    out += extent < 0 ? "*" : std::to_string(extent);
  }
  return out + ']';
}

std::string describe_disagreement(std::string_view label, const std::vector<Opinion>& opinions) {
  std::vector<Opinion> groups;
  for (const auto& [value, ranks] : opinions) {
    auto group = std::ranges::find(groups, value, &Opinion::value);
    if (group == groups.end()) group = groups.insert(group, {value, {}});
    group->ranks.insert(group->ranks.end(), ranks.begin(), ranks.end());
  }
  if (groups.size() < 2) return {};
  // The odd ones out come first.
  std::ranges::sort(groups, {}, [](const Opinion& group) {
    return std::pair(group.ranks.size(), std::ranges::min(group.ranks));
  });
  constexpr std::size_t kMostGroups = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(groups.size(), kMostGroups); ++i) {
    const auto& [value, ranks] = groups[i];
    text += concat(i > 0 ? ", " : "", format_ranks(ranks), ranks.size() == 1 ? " has " : " have ",
                   i == 0 ? concat(label, ' ') : "", value);
  }
  return groups.size() > kMostGroups ? text + ", ..." : text;
}

}  // namespace halay
