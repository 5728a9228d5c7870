#include "timeline/report/summary/pauses.h"

#include <utility>

namespace halay::report {
namespace {

// What happens in more of the steps is part of the loop.
constexpr double kLargestShareOfSteps = 0.3;
// Steps that do more of the model's own work, or that alone communicate, are only pauses if they
// are as rare as this. Otherwise they are long batches, or the ends of accumulations.
constexpr double kMostStepsWithMoreWork = 2;

// Runs of neighbouring bins with long steps, the longest first. A pause makes the step of each rank
// about equally long, so all of them fall into one run.
std::vector<Bins> cluster_long_steps(const Histograms& ranks, double least_length) {
  std::array<double, kBins> counts{}, times{};
  double all = 0;
  for (const auto& [rank, histogram] : ranks) {
    for (const auto& [index, bin] : histogram->bins()) {
      counts[index] += bin.count;
      times[index] += bin.sums.time();
      all += bin.count;
    }
  }
  if (all == 0) return {};
  int middle = 0;
  for (double below = counts[0]; below < all / 2;) below += counts[++middle];
  const double median = times[middle] / counts[middle];
  const double least = std::max(2 * median, median + least_length);

  std::vector<Bins> clusters;
  for (int index = kBins - 1; index > middle; --index) {
    if (counts[index] == 0 || times[index] / counts[index] < least) continue;
    if (clusters.empty() || !clusters.back()[index + 1]) clusters.emplace_back();
    clusters.back().set(index);
  }
  return clusters;
}

// What one rank's long steps have beyond its usual ones.
struct Excess {
  int rank;
  StepGroup steps;
  Sums sums;

  // A long batch shows in backward, and so does DDP's wait for a rank that has paused.
  double work() const {
    return std::max(sums[Sum::Backward], 0.0) + sums[Sum::Synchronize] + sums[Sum::Blocked] -
           sums[Sum::Waiting];
  }
  double rest() const { return sums.time() - sums[Sum::Waiting] - work(); }
  double backward() const { return sums[Sum::Backward]; }
};

std::vector<Excess> list_excesses(const Histograms& ranks, const Bins& cluster, const Bins& usual) {
  std::vector<Excess> excesses;
  for (const auto& [rank, histogram] : ranks) {
    StepGroup steps = histogram->in(cluster);
    if (steps.count == 0) continue;
    const Sums sums = steps.sums - Sums().add(histogram->in(usual).mean(), steps.count);
    excesses.push_back({rank, std::move(steps), sums});
  }
  return excesses;
}

Pause::Place place_outside_backward(const Sums& excess) {
  using enum Pause::Place;
  const std::array<std::pair<double, Pause::Place>, 4> places{
      {{excess[Sum::BeforeModel], BetweenSteps},
       {excess[Sum::Other] - excess[Sum::BeforeModel], Outside},
       {excess[Sum::Forward], Forward},
       {excess[Sum::Update], Update}}};
  return std::ranges::max(places).second;
}

// A pause of the ranks that have much of `part`.
Pause pause_in(const std::vector<Excess>& excesses, double (Excess::*part)() const) {
  const Excess& most = *std::ranges::max_element(excesses, {}, part);
  Pause pause;
  pause.steps = most.steps.numbers;
  pause.count = most.steps.count;
  pause.length = most.sums.time() / pause.count;
  pause.core_wait =
      std::clamp(most.sums[Sum::LongestCoreWait] / pause.count, 0.0, std::max(pause.length, 0.0));
  pause.place = place_outside_backward(most.sums);
  for (const Excess& each : excesses) {
    if ((each.*part)() >= (most.*part)() / 2) pause.ranks.push_back(each.rank);
  }
  return pause;
}

// Also says whether the time went to more work.
std::pair<Pause, bool> explain_excess(const std::vector<Excess>& excesses) {
  const Excess& idlest = *std::ranges::max_element(excesses, {}, &Excess::rest);
  if (idlest.rest() >= std::max(2 * idlest.work(), 0.05 * idlest.sums.time())) {
    return {pause_in(excesses, &Excess::rest), false};
  }
  const Excess& busiest = *std::ranges::max_element(excesses, {}, &Excess::backward);
  if (busiest.backward() >= 0.75 * busiest.sums.time()) {
    Pause pause = pause_in(excesses, &Excess::backward);
    pause.place = Pause::Place::Backward;
    return {pause, true};
  }
  Pause pause = pause_in(excesses, &Excess::work);
  const Excess& most = *std::ranges::max_element(excesses, {}, &Excess::work);
  const bool communicates = most.work() - most.backward() >= 0.75 * most.sums.time();
  pause.place = communicates ? Pause::Place::Communication : Pause::Place::Unknown;
  pause.ranks.clear();
  return {pause, true};
}

bool is_rare(const Histograms& ranks, const Bins& bins) {
  return std::ranges::all_of(ranks, [&](const auto& rank) {
    return rank.second->in(bins).count <= kLargestShareOfSteps * rank.second->in(~Bins()).count;
  });
}

}  // namespace

std::vector<Pause> find_pauses(const Histograms& ranks, double least_length) {
  const std::vector<Bins> clusters = cluster_long_steps(ranks, least_length);
  Bins usual = ~Bins(), taken;
  for (const Bins& cluster : clusters) usual &= ~cluster;

  std::vector<Pause> pauses, with_more_work;
  double steps_with_more_work = 0;
  for (const Bins& cluster : clusters) {
    auto [pause, is_work] = explain_excess(list_excesses(ranks, cluster, usual));
    if (is_work) steps_with_more_work += pause.count;
    if (!is_rare(ranks, taken | cluster)) break;
    taken |= cluster;
    pause.bins = cluster;
    (is_work ? with_more_work : pauses).push_back(std::move(pause));
  }
  if (steps_with_more_work <= kMostStepsWithMoreWork)
    pauses.insert(pauses.end(), with_more_work.begin(), with_more_work.end());
  std::ranges::sort(pauses, std::greater<>(), &Pause::total);
  return pauses;
}

Bins bins_without(const std::vector<Pause>& pauses) {
  Bins bins;
  for (const Pause& pause : pauses) bins |= pause.bins;
  return ~bins;
}

}  // namespace halay::report
