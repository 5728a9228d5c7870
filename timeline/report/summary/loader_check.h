#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "timeline/report/summary/reader.h"

namespace halay::report {

/// A DataLoader whose sampler draws its whole data set.
struct WholeLoader {
  std::string place;  ///< Of the loop over it. Empty if unknown.
  std::string sampler;
  double samples = 0;
  double fingerprint = 0;  ///< Of the data set.
  bool operator==(const WholeLoader&) const = default;
};

/// Judges whether one rank trains on such a loader. One for an evaluation feeds no backward pass.
class LoaderCheck {
 public:
  void see_batch(const Fields& args) {
    last_.reset();
    has_batch_ = true;
    if (args.find("whole_data") == nullptr) return;
    last_ = {std::string(args.text("place").substr(0, kLongest)),
             std::string(args.text("sampler").substr(0, kLongest)), args.number("samples"),
             args.number("whole_data")};
  }

  void see_backward() {
    ++passes_;
    if (!std::exchange(has_batch_, false) || !last_) return;
    if (!first_) first_ = last_;
    if (first_->place == last_->place) ++fed_;
  }

  /// The loader that has fed most backward passes, if it is such a one.
  std::optional<WholeLoader> loader() const {
    return fed_ >= std::max(kLeastPasses, passes_ / 2) ? first_ : std::nullopt;
  }

 private:
  static constexpr std::size_t kLongest = 256;
  static constexpr double kLeastPasses = 3;

  std::optional<WholeLoader> first_, last_;
  bool has_batch_ = false;  // Since the last backward pass.
  double passes_ = 0, fed_ = 0;
};

}  // namespace halay::report
