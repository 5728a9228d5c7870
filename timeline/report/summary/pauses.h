#pragma once

// Tells the few steps that hold a checkpoint, an evaluation or the like from the usual ones.

#include <string>

#include "timeline/report/summary/step_histogram.h"

namespace halay::report {

using Histograms = std::map<int, const StepHistogram*>;  ///< By rank.

/// One pause, or several of about the same length.
struct Pause {
  enum class Place { Unknown, BetweenSteps, Forward, Backward, Update, Outside, Communication };

  Bins bins;
  std::vector<double> steps;  ///< The first of their numbers.
  double count = 0;
  double length = 0;       ///< By how much such a step is longer than a usual one, on average.
  std::vector<int> ranks;  ///< Those that paused, and did not only wait. Empty if unknown.
  Place place = Place::Unknown;
  double core_wait = 0;  ///< The part of `length` in which the scheduler held the rank back.
  std::string span;      ///< The user's span that fills most of it, if there is one.
  bool is_warm_up = false;

  double total() const { return count * length; }
};

/// The costliest first. A step with a pause is at least twice as long as the median, and longer by
/// `least_length`. It fills in neither `span` nor `is_warm_up`.
std::vector<Pause> find_pauses(const Histograms& ranks, double least_length);

/// The bins of the usual steps.
Bins bins_without(const std::vector<Pause>& pauses);

}  // namespace halay::report
