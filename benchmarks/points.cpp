#include "benchmarks/points.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

namespace bench {
namespace {

Point point_of(const nlohmann::json& object) {
  const double bytes = object.at("bytes"), microseconds = object.at("us");
  // Far beyond any measurement, and enough to keep the drawing's arithmetic finite.
  if (bytes < 1 || bytes > 1e15 || microseconds < 1e-6) {
    throw std::runtime_error("impossible figures in " + object.dump());
  }
  return {object.at("library"), object.at("collective"), object.at("dtype"),
          static_cast<std::size_t>(bytes), microseconds};
}

std::vector<Point> points_in(const std::string& path) try {
  std::ifstream file(path);
  if (!file) throw std::system_error(errno, std::generic_category());
  std::vector<Point> points;
  for (const nlohmann::json& object : nlohmann::json::parse(file)) {
    points.push_back(point_of(object));
  }
  return points;
} catch (const std::exception& error) {
  throw std::runtime_error("cannot read the figures in " + path + ": " + error.what());
}

}  // namespace

std::vector<Point> read_points(const std::vector<std::string>& paths) {
  std::vector<Point> all;
  for (const std::string& path : paths) {
    std::vector<Point> points = points_in(path);
    std::erase_if(points, [&](const Point& point) {
      return std::ranges::any_of(all, [&](const Point& known) {
        return known.library == point.library && known.collective == point.collective &&
               known.dtype == point.dtype;
      });
    });
    all.insert(all.end(), points.begin(), points.end());
  }
  return all;
}

}  // namespace bench
