// Jobs that did not end as they should.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

std::vector<int> ranks_that_ended(const Summary& summary, std::string_view reason) {
  std::vector<int> ranks;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.ending == reason) ranks.push_back(number);
  }
  return ranks;
}

std::string describe_failed_op(const FailedOp& op) {
  return concat("rank ", op.rank, op.step > 0 ? " in step " + fixed(op.step, 0) : "", ": ",
                as_plain_line(op.error), '.');
}

// A rank that shuts down in a `finally` block leaves the job before its error shows.
bool has_left_by_choice(const Summary& summary) {
  if (!summary.left_alone) return false;
  return std::ranges::none_of(summary.ranks, [&](const auto& rank) {
    const std::string& error = summary.left_alone->error;
    return rank.second.exit_status != 0 &&
           error.find(concat(" needs rank ", rank.first, " (")) != std::string::npos;
  });
}

std::string describe_end_of_elastic_job(const ElasticSummary& job) {
  if (job.ending.empty()) return "The trace has no end from halayrun.";
  return concat("halayrun ended with status ", job.status, job.last_line.empty() ? "" : ": ",
                as_plain_line(job.last_line), '.');
}

std::string describe_failure(const Summary& summary) {
  if (summary.elastic) return describe_end_of_elastic_job(*summary.elastic);
  std::string text;
  // First, since its error names the rank that has died.
  if (summary.last_failed_op && !has_left_by_choice(summary)) {
    text += " The last op that failed did so on " + describe_failed_op(*summary.last_failed_op);
  }
  if (const std::vector<int> ranks = ranks_that_ended(summary, "error"); !ranks.empty()) {
    text += concat(" An error, or an exit status other than 0, ended ", format_ranks(ranks), '.');
  }
  std::map<int, std::vector<int>> by_status;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.exit_status != 0) by_status[rank.exit_status].push_back(number);
  }
  for (const auto& [status, ranks] : by_status) {
    text += concat(" After the timeline's end, ", format_ranks(ranks), " exited with status ",
                   status, '.');
  }
  if (const std::vector<int> ranks = ranks_that_ended(summary, "");
      !ranks.empty() && !(summary.has_failed() && has_left_by_choice(summary))) {
    text += concat(" The events of ", format_ranks(ranks), " break off without an end.");
  }
  if (summary.steps > 0) text += concat(" The trace has ", counted(summary.steps, "step"), '.');
  return text.substr(1);
}

}  // namespace

MaybeFinding find_failure(const Summary& summary, bool is_baseline) {
  const std::string job = is_baseline ? "The job of " + as_name(summary.path) : "The job";
  if (summary.has_failed()) {
    return Finding{"failed", job + " failed", describe_failure(summary),
                   concat("Find the rank that failed first, which ",
                          summary.speaks_torch() ? "torchrun names as the root cause, and halayrun"
                                                 : "halayrun names",
                          " in its last line, and read its "
                          "output. A rank that was killed, as for a lack of memory, leaves no "
                          "error of its own.")};
  }
  if (!summary.endings.contains("")) return {};
  return Finding{"unfinished",
                 job + " was killed or is still running, or the file has lost its end",
                 describe_failure(summary),
                 concat("If the job is over, read its output, and look for a crash, a time limit, "
                        "a lack of memory "
                        "or a full disk. If it hangs, send SIGUSR1 to ",
                        summary.speaks_torch() ? "a rank, and it" : "halayrun, and each rank",
                        " says what it waits for.")};
}

MaybeFinding find_stopped_early(const Summary& summary) {
  if (!has_left_by_choice(summary)) return {};
  const std::string cpp = advise_on_early_stop(Language::Cpp, " ");
  const std::string python = advise_on_early_stop(Language::Python, " ");
  return Finding{"stopped_early", "A rank stopped before the others",
                 "An op failed on " + describe_failed_op(*summary.left_alone),
                 summary.speaks_torch()
                     ? "If ranks have different numbers of batches, put the loop under "
                       "DistributedDataParallel's join(), or use a DistributedSampler, which gives "
                       "all the same number. If one rank decides to stop early, share that "
                       "decision with dist.all_reduce() before any rank breaks."
                     : summary.in_language(cpp, python)};
}

}  // namespace halay::report
