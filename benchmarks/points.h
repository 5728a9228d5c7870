#pragma once

#include <string>
#include <vector>

namespace bench {

/// How long one call of a library took.
struct Point {
  std::string library;
  std::string collective;
  std::string dtype;
  std::size_t bytes;
  double microseconds;
};

/// Reads the JSON that the scripts of benchmarks/peers write. A library's line for a collective and
/// dtype comes from the first file that has it. Throws an error that names a bad file.
std::vector<Point> read_points(const std::vector<std::string>& paths);

}  // namespace bench
