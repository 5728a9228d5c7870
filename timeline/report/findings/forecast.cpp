#include "timeline/report/findings/forecast.h"

#include <algorithm>
#include <functional>

namespace halay::report {
namespace {

using Exchange = OptimizerFacts::Exchange;
using Sharding = OptimizerFacts::Sharding;
using Shape = OptimizerFacts::Shape;

// The first step is left out of the means.
constexpr double kLeastSteps = 4;

// A trace cannot show the cost of work that the job does not do yet. These were measured on one
// core, with benchmarks/advice.py.
constexpr double kShardingForTensor = 1, kCopyForByte = 1e-4;
constexpr double kLowRankForMatrix = 15, kLowRankForElement = 1e-3;
constexpr double kFp16ForElement = 2e-4;

// The time of a reduce-scatter or an allgather, as a share of an allreduce's. In shared memory,
// each copies almost as much.
constexpr double kHalfBetweenHosts = 0.5, kHalfInHost = 0.9;

// Fewer bytes would show the latency, or the burst that an idle link allows.
constexpr double kLeastBytesForARate = 512 << 10;

// Adds up `value` for each gradient of all optimizers.
double total(const Summary& summary, const auto& value) {
  double sum = 0;
  for (const auto& [suffix, optimizer] : summary.optimizer_facts) {
    for (const Shape& shape : optimizer.shapes) sum += shape.count * std::invoke(value, shape);
  }
  return sum;
}

bool all_optimizers(const Summary& summary, const auto& holds) {
  return std::ranges::all_of(summary.optimizer_facts,
                             [&](const auto& each) { return holds(each.second); });
}

// The stages do not tell optimizers apart, so all must be alike. On GPUs they are the host's.
bool can_tell(const Summary& summary) {
  if (summary.optimizer_facts.empty() || summary.size < 2 || summary.basis != Basis::Steps ||
      summary.steps < kLeastSteps || summary.on_gpus() || !summary.sees_all_waits() ||
      summary.filtered.any() || summary.step[Sum::GradientBytes] <= 0) {
    return false;
  }
  const Exchange first = summary.optimizer_facts.begin()->second.exchange;
  return (first == Exchange::Allreduce || first == Exchange::Sharded) &&
         all_optimizers(summary, [&](const OptimizerFacts& each) {
           return each.exchange == first && each.members == summary.size && each.wire_bytes > 0;
         });
}

// The gradients' traffic in a step of the trace.
class Traffic {
 public:
  explicit Traffic(const Summary& summary) : step_(summary.step), time_(step_[Sum::GradientTime]) {
    for (const auto& [suffix, each] : summary.optimizer_facts) wire_bytes_ += each.wire_bytes;
    exposed_ = std::min(step_[Sum::GradientBlocked], time_);
    // A batch that shares its core with backward takes longer than the link needs.
    if (step_[Sum::LateBytes] >= kLeastBytesForARate) {
      const double for_byte = step_[Sum::LateTime] / step_[Sum::LateBytes];
      time_ = std::clamp(for_byte * step_[Sum::GradientBytes], exposed_, time_);
    }
  }

  double wire_bytes() const { return wire_bytes_; }

  /// How often all gradients are reduced in a step.
  double rounds() const { return step_[Sum::GradientPayload] / wire_bytes_; }

  /// Of the gradients' transfer.
  double time() const { return time_; }

  /// Of allreduces of `bytes` in each round.
  double time_for(double bytes) const {
    return rounds() * bytes * time_ / step_[Sum::GradientBytes];
  }

  /// The part of the transfer that the loop waits for.
  double exposed() const { return exposed_; }

  /// The same, if the transfer took `time`. Backward hides as much as before, but never the last
  /// batch.
  double exposed_of(double time) const {
    if (time_ <= 0) return 0;
    const double last = std::min(exposed_, time_ / std::max(step_[Sum::GradientBatches], 1.0));
    return std::max(time - (time_ - exposed_), last * time / time_);
  }

 private:
  const Sums& step_;
  double time_;
  double exposed_ = 0, wire_bytes_ = 0;
};

bool crosses_hosts(const Summary& summary) {
  return summary.step[Sum::LinkTime] > 0;
}

// The largest share of the update that a rank is left with.
double share_of_update(const Summary& summary) {
  double largest = 0;
  for (const auto& [suffix, optimizer] : summary.optimizer_facts) {
    if (optimizer.sharding != Sharding::Tensors) continue;
    for (const Shape& shape : optimizer.shapes) largest = std::max(largest, shape.bytes());
  }
  return std::max(1.0 / summary.size, largest / std::max(total(summary, &Shape::bytes), 1.0));
}

std::optional<ShardedForecast> forecast_sharded(const Summary& summary, const Traffic& traffic) {
  const auto accepts = [](const OptimizerFacts& each) {
    return each.exchange == Exchange::Allreduce && each.sharding != Sharding::Refused;
  };
  if (!all_optimizers(summary, accepts)) return {};
  const auto scatters = [](const OptimizerFacts& each) {
    return each.sharding == Sharding::Elements && !each.has_sparse && !each.has_step_hooks;
  };
  const Sums& step = summary.step;
  const double bytes = total(summary, &Shape::bytes);
  ShardedForecast result;
  result.averages_whole = step[Sum::OwnSynchronizes] >= 0.5 || !all_optimizers(summary, scatters);
  result.update = step[Sum::Update] * share_of_update(summary) +
                  kShardingForTensor * total(summary, [](const Shape&) { return 1; });
  const double half = crosses_hosts(summary) ? kHalfBetweenHosts : kHalfInHost;
  result.more_communication = half * traffic.time_for(bytes);
  if (result.averages_whole) {
    result.update += kCopyForByte * bytes / summary.size;
  } else {
    result.more_communication += traffic.exposed_of(half * traffic.time()) - traffic.exposed();
  }
  result.step = step.time() - step[Sum::Update] + result.update + result.more_communication;
  return result;
}

// The factors have float32 at least.
double factor_bytes(const Shape& shape) {
  return PowerSgdForecast::kRank * (shape.rows + shape.columns) *
         std::max(shape.element_bytes, 4.0);
}

bool is_compressed(const Shape& shape) {
  return 2 * factor_bytes(shape) <= shape.bytes();
}

PowerSgdForecast forecast_power_sgd(const Summary& summary, const Traffic& traffic) {
  const Sums& step = summary.step;
  PowerSgdForecast result{.bytes_now = traffic.wire_bytes()};
  const double factors = total(
      summary, [](const Shape& shape) { return is_compressed(shape) ? factor_bytes(shape) : 0; });
  const double whole =
      total(summary, [](const Shape& shape) { return is_compressed(shape) ? 0 : shape.bytes(); });
  result.bytes = factors + whole;
  result.arithmetic =
      traffic.rounds() * total(summary, [](const Shape& shape) {
        return is_compressed(shape) ? kLowRankForMatrix + kLowRankForElement * shape.elements() : 0;
      });
  // The second factors leave after backward.
  const double exposed =
      traffic.exposed_of(traffic.time_for(whole + factors / 2)) + traffic.time_for(factors / 2);
  result.step = step.time() - traffic.exposed() + exposed + result.arithmetic;
  if (summary.uses_exchange(Exchange::Sharded)) {
    result.step +=
        step[Sum::Update] * (1 / share_of_update(summary) - 1) - step[Sum::GatherBlocked];
  }
  return result;
}

std::optional<double> forecast_fp16(const Summary& summary, const Traffic& traffic) {
  const double bytes = total(summary, [](const Shape& shape) {
    return shape.elements() * std::min(shape.element_bytes, 2.0);
  });
  if (bytes >= traffic.wire_bytes()) return {};
  const Sums& step = summary.step;
  const double time = traffic.time() * bytes / traffic.wire_bytes();
  return step.time() - traffic.exposed() + traffic.exposed_of(time) +
         traffic.rounds() * kFp16ForElement * total(summary, &Shape::elements);
}

}  // namespace

Forecast make_forecast(const Summary& summary) {
  if (!can_tell(summary)) return {};
  const Traffic traffic(summary);
  const bool is_elastic = summary.round > 0;  // Then only fp16 is allowed.
  Forecast forecast;
  if (!is_elastic) forecast.sharded = forecast_sharded(summary, traffic);
  // Inside a host, bytes cost no more than the arithmetic that would save them.
  if (!crosses_hosts(summary)) return forecast;
  const auto takes_it = [](const OptimizerFacts& each) { return each.class_name != "LBFGS"; };
  if (!is_elastic && all_optimizers(summary, takes_it))
    forecast.power_sgd = forecast_power_sgd(summary, traffic);
  forecast.fp16 = forecast_fp16(summary, traffic);
  return forecast;
}

}  // namespace halay::report
