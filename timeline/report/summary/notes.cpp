#include "timeline/report/summary/notes.h"

#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

using Notes = std::vector<std::string>;

std::string in_words(const std::vector<std::string>& items) {
  std::string text;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 == items.size() ? " and " : ", ";
    text += items[i];
  }
  return text;
}

void note_what_is_missing(const Summary& summary, Notes& notes) {
  if (summary.reading.end != ReadResult::End::Whole) {
    notes.push_back(concat(
        "The file is ", summary.reading.end == ReadResult::End::Truncated ? "truncated" : "damaged",
        " at byte ", summary.reading.stopped_at,
        ", and this covers what comes before. --mend FILE writes a copy that the viewers open."));
  } else if (summary.has_failed()) {
    notes.emplace_back("The job ended with an error.");
  } else if (summary.endings.contains("")) {
    notes.emplace_back(
        "The timeline has no end: the job is still running or was killed, or the disk was full.");
  }
  if (summary.lacks_ranks()) {
    notes.push_back(
        concat("The file has only ", summary.ranks.size(), " of the ", summary.size, " ranks."));
  }
  if (summary.dropped > 0) {
    notes.push_back(concat("The timeline became full, and lacks the last ",
                           static_cast<std::uint64_t>(std::min(summary.dropped, 1e18)),
                           " events or more."));
  }
  if (summary.filtered.any()) {
    notes.push_back(concat("Events have been filtered out of the file: it lacks ",
                           in_words(summary.filtered_kinds()),
                           ". The findings that need those are not looked for."));
  }
}

void note_unseen_waits(const Summary& summary, Notes& notes) {
  if (summary.sees_all_waits()) return;
  if (summary.c10d_ops > 0) {
    notes.push_back(concat("torch.distributed ran ", counted(summary.c10d_ops, "collective"),
                           " on a rank that the timeline cannot time, so their waiting and "
                           "communication are part of the stages. It can time those of the back "
                           "end \"halay\", in a job that starts with HALAY_TIMELINE."));
  } else if (summary.filtered.any() || summary.lacks_ranks() || summary.has_gradients) {
    notes.emplace_back("The file may lack waits, so it cannot tell how long the ranks wait.");
  } else {
    notes.emplace_back(
        "The timeline shows only Halay's ops. If the ranks communicate through another library, "
        "as with DDP, that time is part of the stages.");
  }
}

void note_how_steps_count(const Summary& summary, Notes& notes) {
  if (summary.basis == Basis::Whole) {
    notes.push_back(
        concat("It has fewer than two steps, so the times are those of the whole trace.",
               summary.is_clean() && summary.backwards == 0 && !summary.speaks_torch()
                   ? concat(" A loop without a DistributedOptimizer can call ",
                            summary.spell("mark_step()"), '.')
                   : ""));
  } else if (summary.basis == Basis::Backwards && !summary.filtered.stages &&
             summary.speaks_torch()) {
    notes.emplace_back(
        "No optimizer of torch.optim was seen to step, so each backward pass counts as a step.");
  } else if (summary.basis == Basis::Backwards && !summary.filtered.stages) {
    notes.push_back(concat("No DistributedOptimizer or ", summary.spell("mark_step()"),
                           " ended a step, so each backward pass counts as one."));
  } else if (summary.basis == Basis::Backwards) {
    notes.emplace_back("Each backward pass counts as a step.");
  }
  if (summary.ends_in_low_rank_warm_up) {
    notes.emplace_back(
        "The figures do not show what PowerSGD saves: the trace ends within its warm-up, or no "
        "gradient is large enough to compress.");
  } else if (summary.low_rank_warm_up > 0) {
    notes.push_back(concat("The figures leave out PowerSGD's warm-up, which ends with step ",
                           fixed(summary.low_rank_warm_up, 0), '.'));
  }
  for (const bool warm_up : {true, false}) {
    std::vector<double> steps;
    double count = 0, total = 0;
    for (const Pause& pause : summary.pauses) {
      if (pause.is_warm_up != warm_up) continue;
      steps.insert(steps.end(), pause.steps.begin(), pause.steps.end());
      count += pause.count;
      total += pause.total();
    }
    if (count == 0) continue;
    std::ranges::sort(steps);
    notes.push_back(concat("The figures leave out ", name_steps(steps, count), ", with ",
                           as_time(total), " of ", warm_up ? "warm-up" : "pause", '.'));
  }
}

}  // namespace

std::string name_steps(const std::vector<double>& first, double count) {
  constexpr std::size_t kMostNamed = 5;
  std::vector<std::string> items;
  for (std::size_t i = 0; i < std::min(first.size(), kMostNamed); ++i)
    items.push_back(fixed(first[i], 0));
  if (const double more = count - static_cast<double>(items.size()); more > 0)
    items.push_back(fixed(more, 0) + " more");
  return concat(count > 1 ? "steps " : "step ", in_words(items));
}

std::vector<std::string> list_notes(const Summary& summary) {
  Notes notes;
  if (summary.elastic && summary.elastic->rounds > 1) {
    notes.push_back(concat("That is round ", summary.round,
                           ", which has the most time in steps. The step time, the tensors and the "
                           "numbers of ranks and steps are that round's."));
  }
  note_what_is_missing(summary, notes);
  note_unseen_waits(summary, notes);
  note_how_steps_count(summary, notes);
  if (summary.on_gpus()) {
    notes.emplace_back("The times of the stages are the host's, which runs ahead of its GPU.");
  }
  return notes;
}

}  // namespace halay::report
