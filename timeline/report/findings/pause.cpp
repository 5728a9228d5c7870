// Time that is lost in a few steps, and not in each.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/notes.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

constexpr double kNotablePauseShare = 0.1, kLeastPauseTime = 100'000;
constexpr std::size_t kPausesInAFinding = 3;

// 0 unless there are three or more at equal distances.
double period_of(const std::vector<double>& steps) {
  if (steps.size() < 3) return 0;
  const double period = steps[1] - steps[0];
  for (std::size_t i = 2; i < steps.size(); ++i) {
    if (steps[i] - steps[i - 1] != period) return 0;
  }
  return period;
}

std::string describe_place(const Pause& pause) {
  switch (pause.place) {
    case Pause::Place::BetweenSteps:
      return pause.count > 1 ? ", before the forward pass"
                             : concat(", after step ", fixed(pause.steps.front() - 1, 0),
                                      " and before the next forward pass");
    case Pause::Place::Forward: return ", between the model's first layer and backward";
    case Pause::Place::Backward: return ", during backward";
    case Pause::Place::Update: return ", in the optimizer's update";
    case Pause::Place::Outside: return ", after backward";
    case Pause::Place::Communication: return ", while the ranks communicate";
    case Pause::Place::Unknown: break;
  }
  return "";
}

std::string describe_pause(const Summary& summary, const Pause& pause) {
  const double period = period_of(pause.steps);
  std::string text =
      concat("In ", name_steps(pause.steps, pause.count),
             period > 1 ? concat(", so every ", fixed(period, 0), " steps") : "", ", ",
             pause.ranks.empty() ? "the job" : format_ranks(pause.ranks),
             pause.ranks.size() > 1 ? " pause for " : " pauses for ", as_time(pause.length),
             pause.count > 1 ? " each time" : "", describe_place(pause),
             pause.span.empty() ? "" : ", in the span " + as_name(pause.span), '.');
  if (pause.core_wait >= pause.length / 3) {
    text += concat(" For ", as_time(pause.core_wait), " of that, a thread waits for a core.");
  }
  if (!pause.ranks.empty() && pause.ranks.size() < summary.ranks.size() &&
      summary.sees_all_waits() && summary.has_gradients) {
    text += " The other ranks wait meanwhile.";
  }
  return text;
}

std::string advise_on_pause(const Summary& summary, const Pause& pause) {
  if (pause.core_wait >= pause.length / 3) return "Look at what else ran on that host at the time.";
  if (pause.place == Pause::Place::Communication)
    return "Look at the network, and at the ops of that step in the timeline.";
  return concat(
      pause.span.empty()
          ? concat("Put ", summary.spell_span(), " around each suspect, to see which it is. ")
          : "",
      "If it is a checkpoint, write it less often, or from a copy on another thread. If it is an "
      "evaluation, run it less often, and give each rank a share of it.",
      pause.count > 1
          ? " If it is the data loader, give it more workers, and keep them between epochs."
          : "");
}

// Long steps that follow each other are no checkpoints: for a while, every step is slow.
MaybeFinding find_slow_stretch(const Summary& summary, const std::vector<const Pause*>& pauses) {
  constexpr std::ptrdiff_t kShortestStretch = 5;
  std::vector<double> steps;
  double count = 0, total = 0;
  for (const Pause* pause : pauses) {
    steps.insert(steps.end(), pause->steps.begin(), pause->steps.end());
    count += pause->count;
    total += pause->total();
  }
  std::ranges::sort(steps);
  // Only the first numbers are kept, and a stray long step may come before the stretch.
  auto first = steps.begin(), last = first;
  for (auto begin = steps.begin(); begin != steps.end();) {
    auto end = std::adjacent_find(begin, steps.end(), [](double a, double b) { return b > a + 1; });
    if (end != steps.end()) ++end;
    if (end - begin > last - first) std::tie(first, last) = std::pair(begin, end);
    begin = end;
  }
  const Pause& main = *pauses.front();
  if (last - first < std::max(kShortestStretch, std::ssize(steps) / 2) ||
      std::ranges::count_if(
          main.steps, [&](double step) { return step >= *first && step <= last[-1]; }) < 2) {
    return {};
  }
  return Finding{"slow_stretch",
                 concat("Every step is slow for a while, from step ", fixed(*first, 0), " on"),
                 concat("In ", counted(count, "step"), ", ",
                        main.ranks.empty() ? "the job" : format_ranks(main.ranks),
                        main.ranks.size() > 1 ? " take " : " takes ", as_time(total / count),
                        " longer", describe_place(main), ". The other steps take ",
                        as_time(summary.step.time()), " each."),
                 concat("See what changed at that step: the data, a phase of the training, or "
                        "other work on the host. Put ",
                        summary.spell_span(), " around each suspect, to see which it is.")};
}

// Without steps, a pause shows as one wait that outweighs all others.
MaybeFinding find_one_long_wait(const Summary& summary) {
  const LongWait& wait = summary.longest_wait;
  if (wait.length < kLeastPauseTime || !summary.has_all_waits) return {};
  const Sums& all = summary.ranks.at(wait.rank).step;
  if (wait.length < all.waiting() / 2 || all.share(wait.length) < kNotableShare) return {};
  return Finding{
      "pause", "The job pauses once, for " + as_time(wait.length),
      concat("Rank ", wait.rank, " waits that long for rank ", wait.last_rank, " in one op, ",
             as_name(summary.optimizers.split(wait.tensor).plain), ", which is ",
             as_percent(all.share(wait.length)), " of the time."),
      concat("See what rank ", wait.last_rank, " does before that op.",
             summary.speaks_torch()
                 ? ""
                 : concat(" If the loop calls ", summary.spell("mark_step()"),
                          ", the report can give the step, and judge the other steps."))};
}

}  // namespace

MaybeFinding find_pause(const Summary& summary) {
  if (summary.basis == Basis::Whole) return find_one_long_wait(summary);
  std::vector<const Pause*> pauses;
  double count = 0, total = 0;
  for (const Pause& pause : summary.pauses) {
    if (pause.is_warm_up) continue;
    pauses.push_back(&pause);
    count += pause.count;
    total += pause.total();
  }
  if (total < std::max(kLeastPauseTime, kNotablePauseShare * summary.time_in_steps)) return {};
  if (MaybeFinding stretch = find_slow_stretch(summary, pauses)) return stretch;
  std::string evidence;
  for (std::size_t i = 0; i < std::min(pauses.size(), kPausesInAFinding); ++i)
    evidence += describe_pause(summary, *pauses[i]) + ' ';
  return Finding{
      "pause",
      concat("The job pauses ",
             count > 1 ? counted(count, "time") : "once, in " + name_steps(pauses[0]->steps, 1),
             ", for ", as_time(total), count > 1 ? " in all" : ""),
      concat(evidence, count > 1 ? "All pauses take " : "That is ",
             as_percent(std::min(total / summary.time_in_steps, 1.0)),
             " of the time. The other steps take ", as_time(summary.step.time()), " each."),
      advise_on_pause(summary, *pauses[0])};
}

}  // namespace halay::report
