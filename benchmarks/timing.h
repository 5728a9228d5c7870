#pragma once

#include <functional>
#include <vector>

namespace bench {

using Step = std::function<void()>;

double microseconds(const Step& step);
double median(std::vector<double> values);

/// The median time of `repeats` calls, back to back, after three that do not count.
double median_microseconds(const Step& step, int repeats);

/// The largest of all ranks' values. All ranks must call it.
double on_worst_rank(double value);

/// Takes each measure once a round, so that a busy moment of the machine weighs on all alike.
/// Returns each one's median on its worst rank. All ranks must call it.
std::vector<double> in_turns(const std::vector<std::function<double()>>& measures, int rounds);

/// printf on rank 0.
[[gnu::format(printf, 1, 2)]] void print(const char* format, ...);

}  // namespace bench
