#pragma once

// Numbers and names as people read them.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>

#include "support/text.h"

namespace halay::report {

inline std::string fixed(double value, int decimals) {
  std::array<char, 400> text{};
  const int length = std::snprintf(text.data(), text.size(), "%.*f", decimals, value);
  return {text.data(), static_cast<std::size_t>(length)};
}

/// Three digits, or all before the point.
inline std::string rounded(double value) {
  const double size = std::abs(value);
  const bool is_whole = std::abs(value - std::round(value)) < 1e-6;
  if (size >= 99.95 || is_whole) return fixed(value, 0);
  return fixed(value, size >= 9.995 ? 1 : 2);
}

inline std::string as_time(double microseconds) {
  const double size = std::abs(microseconds);
  if (size < 999.5) return fixed(microseconds, 0) + " us";
  return size < 999'500 ? rounded(microseconds / 1e3) + " ms" : rounded(microseconds / 1e6) + " s";
}

inline std::string as_bytes(double bytes) {
  for (const char* unit : {" B", " kB", " MB"}) {
    if (bytes < 999.5) return rounded(bytes) + unit;
    bytes /= 1000;
  }
  return rounded(bytes) + " GB";
}

/// As networks are rated.
inline std::string as_bit_rate(double bytes_per_second) {
  const double megabits = bytes_per_second * 8 / 1e6;
  return megabits < 999.5 ? rounded(megabits) + " Mbit/s" : rounded(megabits / 1e3) + " Gbit/s";
}

inline std::string as_percent(double share) {
  return fixed(100 * share, share > 0 && share < 0.0095 ? 1 : 0) + '%';
}

/// "1 rank" or "2 ranks".
inline std::string counted(double count, std::string_view thing) {
  return concat(rounded(count), ' ', thing, rounded(count) == "1" ? "" : "s");
}

/// In quotes, on one line, and cut in the middle if it has more than `most` bytes.
inline std::string as_name(std::string_view name, std::size_t most = 44) {
  if (name.size() <= most) return quote(name);
  const auto continues = [&](std::size_t at) { return (name[at] & 0xc0) == 0x80; };
  std::size_t head = most / 2 - 2, tail = name.size() - (most / 2 - 1);
  while (head > 0 && continues(head)) --head;
  while (tail < name.size() && continues(tail)) ++tail;
  return quote(concat(name.substr(0, head), "...", name.substr(tail)));
}

/// The first line, with spaces for control characters, and without a full stop.
inline std::string as_plain_line(std::string_view text) {
  std::string line(text.substr(0, text.find('\n')));
  std::ranges::replace_if(line, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  if (line.ends_with('.')) line.pop_back();
  return line;
}

/// ` at "train.py:12"`, or nothing for an unknown place.
inline std::string at_place(std::string_view place) {
  return place.empty() ? "" : " at " + as_name(place);
}

}  // namespace halay::report
