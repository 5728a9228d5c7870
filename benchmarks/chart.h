#pragma once

#include <string>
#include <vector>

#include "benchmarks/points.h"

namespace bench {

/// The library whose line is grey, and may leave the panel so that it does not flatten the others.
inline constexpr const char* kReference = "memcpy";

/// An SVG of bandwidth over size, with a panel for each collective and a line for each library.
/// It has no background, and its colours show on light and dark pages.
std::string chart(const std::string& title, const std::vector<Point>& points);

}  // namespace bench
