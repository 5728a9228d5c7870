#pragma once

#include <vector>

#include "timeline/report/summary/sums.h"

namespace halay::report {

/// The steps of all ranks in their order, for a chart. Neighbours merge as they become many.
class StepSeries {
 public:
  void add(std::size_t position, const Sums& step) {
    while (position / steps_per_point_ >= kMostPoints) {
      std::vector<Point> fewer(kMostPoints / 2);
      for (std::size_t i = 0; i < points_.size(); ++i) {
        fewer[i / 2].sums.add(points_[i].sums);
        fewer[i / 2].count += points_[i].count;
      }
      points_ = std::move(fewer);
      steps_per_point_ *= 2;
    }
    const std::size_t index = position / steps_per_point_;
    if (index >= points_.size()) points_.resize(index + 1);
    points_[index].sums.add(step);
    ++points_[index].count;
  }

  std::size_t steps_per_point() const { return steps_per_point_; }

  std::vector<Sums> means() const {
    std::vector<Sums> means;
    means.reserve(points_.size());
    for (const Point& point : points_) means.push_back(point.sums / std::max(point.count, 1.0));
    return means;
  }

 private:
  static constexpr std::size_t kMostPoints = 512;

  struct Point {
    Sums sums;
    double count = 0;
  };

  std::vector<Point> points_;
  std::size_t steps_per_point_ = 1;
};

}  // namespace halay::report
