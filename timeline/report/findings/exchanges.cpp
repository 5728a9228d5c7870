// Options of the optimizer that would shorten the step.

#include <algorithm>
#include <cmath>

#include "support/text.h"
#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

// Shares of the step. PowerSGD must gain more, since it changes what the job computes.
constexpr double kLeastGain = 0.05, kLeastGainOfPowerSgd = 0.2;
constexpr double kLeastLeadOfPowerSgd = 0.1;  // Over the options that keep the results.
constexpr double kLeastTime = 1000;

bool is_worth(const Summary& summary, double gain, double least_share) {
  return gain >= kLeastTime && summary.step.share(gain) >= least_share;
}

// The part of the transfer in which a rank has no core may not shrink with the bytes.
double gain_of_fewer_bytes(const Summary& summary, const ShortOfCores& short_of_cores,
                           double step) {
  const double with_cores = 1 - summary.step.share(time_without_cores(summary, short_of_cores));
  return (summary.step.time() - step) * std::max(with_cores, 0.0);
}

bool power_sgd_pays(const Report& report, const ShortOfCores& short_of_cores) {
  const auto& [sharded, power_sgd, fp16] = report.forecast;
  if (!power_sgd) return false;
  const double gain = gain_of_fewer_bytes(report.summary, short_of_cores, power_sgd->step);
  const double otherwise = std::min(sharded ? sharded->step : HUGE_VAL, fp16.value_or(HUGE_VAL));
  return is_worth(report.summary, gain, kLeastGainOfPowerSgd) &&
         power_sgd->step <= (1 - kLeastLeadOfPowerSgd) * otherwise;
}

std::string describe_gain(const Summary& summary, double step) {
  const double now = summary.step.time();
  return concat("would shorten a step by about ", as_percent(1 - step / now), ", from ",
                as_time(now), " to ", as_time(step));
}

std::string name_optimizers(const Summary& summary) {
  return summary.optimizer_facts.size() > 1 ? "each optimizer" : "the optimizer";
}

std::string name_classes(const Summary& summary) {
  std::set<std::string> classes;
  for (const auto& [suffix, each] : summary.optimizer_facts) classes.insert(each.class_name);
  return classes.size() == 1 ? " of " + as_plain_line(*classes.begin()) : "";
}

std::string explain_gather(const Summary& summary, const ShardedForecast& sharded) {
  if (summary.step.share(sharded.more_communication) < 0.01) return {};
  return concat(" Gathering the weights would add ", as_time(sharded.more_communication),
                " of communication",
                !sharded.averages_whole ? ", since backward cannot hide it."
                : summary.step[Sum::OwnSynchronizes] >= 0.5
                    ? ", since the loop calls synchronize(), which averages whole gradients."
                    : ", since these gradients have to be averaged whole.");
}

}  // namespace

MaybeFinding find_repeated_update(const Report& report, const ShortOfCores& short_of_cores) {
  if (!report.forecast.sharded) return {};
  const Summary& summary = report.summary;
  const ShardedForecast& sharded = *report.forecast.sharded;
  if (!is_worth(summary, summary.step.time() - sharded.step, kLeastGain)) return {};
  const double update = summary.step[Sum::Update];
  return Finding{
      "repeated_update", "A sharded update " + describe_gain(summary, sharded.step),
      concat("Each of the ", summary.size, " ranks repeats the whole update", name_classes(summary),
             ", which takes ", as_time(update), " (", as_percent(summary.step.share(update)),
             "). A rank's share would take ", as_time(sharded.update), '.',
             explain_gather(summary, sharded)),
      concat("Give ", name_optimizers(summary), ' ',
             summary.in_language(".sharded = true", "sharded=True"),
             ". The weights stay the same up to rounding, and a rank keeps only its share of the "
             "optimizer's state.",
             power_sgd_pays(report, short_of_cores)
                 ? " It cannot be combined with PowerSGD, which gains more but changes the "
                   "training. Take this one if the results must stay as they are."
                 : "")};
}

MaybeFinding find_compressible_gradients(const Report& report, const ShortOfCores& short_of_cores) {
  if (!report.forecast.power_sgd || !power_sgd_pays(report, short_of_cores)) return {};
  const Summary& summary = report.summary;
  const PowerSgdForecast& power_sgd = *report.forecast.power_sgd;
  const std::optional<double>& fp16 = report.forecast.fp16;
  const double blocked = summary.step[Sum::GradientBlocked] + summary.step[Sum::GatherBlocked];
  const bool is_sharded = summary.uses_exchange(OptimizerFacts::Exchange::Sharded);
  constexpr int kRank = PowerSgdForecast::kRank;
  return Finding{
      "compressible_gradients", "PowerSGD " + describe_gain(summary, power_sgd.step),
      concat(
          "The loop waits ", as_time(blocked), " a step (", as_percent(summary.step.share(blocked)),
          ") for ", is_sharded ? "gradients and weights" : "gradients",
          " that move between hosts. ", "With factors of rank ", kRank, ", the gradients' ",
          as_bytes(power_sgd.bytes_now), " would become ", as_bytes(power_sgd.bytes),
          ", for about ", as_time(power_sgd.arithmetic), " of arithmetic.",
          fp16 && is_worth(summary, gain_of_fewer_bytes(summary, short_of_cores, *fp16), kLeastGain)
              ? concat(" With fp16 compression instead, which only rounds, a step would take ",
                       as_time(*fp16), '.')
              : ""),
      concat(
          "Give ", name_optimizers(summary), ' ',
          summary.in_language(concat(".compression = halay::Compression::power_sgd(", kRank, ')'),
                              concat("compression=hvd.Compression.power_sgd(", kRank, ')')),
          is_sharded ? ", in place of the sharded update, which it excludes" : "",
          ". This changes the arithmetic of training: each step uses an approximation of the "
          "gradients, and makes up the rest later. Compare the accuracy with that of an exact "
          "run, and raise the rank if it falls short. It also needs memory for another copy of "
          "the gradients.")};
}

}  // namespace halay::report
