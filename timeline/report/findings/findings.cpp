// The usual reasons for slow training. docs/report.md lists the thresholds.

#include "timeline/report/findings/report.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

constexpr double kNotableShare = 0.15;  // Of a step.
constexpr double kLeastRepeats = 3;
constexpr double kLeastLag = 200;  // Microseconds.

using MaybeFinding = std::optional<Finding>;

std::string of_step(const Summary& summary, const Sums& step, double time) {
  return concat(as_time(time), summary.basis == Basis::Whole ? " in all" : " a step", " (",
                as_percent(step.share(time)), ')');
}

std::string name_rank(const Summary& summary, int rank) {
  return concat(rank, " on ", as_name(summary.ranks.at(rank).host));
}

MaybeFinding find_straggler(const Summary& summary, std::optional<int>& straggler) {
  const auto worst =
      std::ranges::max_element(summary.blame, {}, [](const auto& b) { return b.second.waiting; });
  if (worst == summary.blame.end() || !summary.ranks.contains(worst->first)) return {};
  const auto& [suspect, caused] = *worst;
  double all_waiting = 0;
  for (const auto& [rank, cost] : summary.blame) all_waiting += cost.waiting;
  Sums others;
  std::vector<double> computes;
  for (const auto& [number, rank] : summary.ranks) {
    if (number == suspect || rank.steps == 0) continue;
    others.add(rank.step);
    computes.push_back(rank.step.compute());
  }
  if (computes.empty() || caused.count < kLeastRepeats) return {};
  others = others / static_cast<double>(computes.size());
  std::ranges::sort(computes);
  const double usual = computes[(computes.size() - 1) / 2];
  const Sums& own = summary.ranks.at(suspect).step;
  if (others.share(others.waiting()) < kNotableShare || caused.waiting < 0.75 * all_waiting ||
      own.compute() < std::max(1.2 * usual, usual + kLeastLag)) {
    return {};
  }

  straggler = suspect;
  std::string evidence = concat("The others wait ", of_step(summary, others, others.waiting()),
                                ", and ", as_percent(caused.waiting / all_waiting),
                                " of all waiting is for this rank. It computes for ",
                                as_time(own.compute()), ", and they for ", as_time(usual), '.');
  if (summary.backwards > 0) {
    const std::array<std::pair<Sum, const char*>, 4> stages{{{Sum::Forward, "in forward"},
                                                             {Sum::Backward, "in backward"},
                                                             {Sum::Update, "in the update"},
                                                             {Sum::Other, "outside the model"}}};
    const auto longest =
        std::ranges::max(stages, {}, [&](const auto& s) { return own[s.first] - others[s.first]; });
    evidence += concat(" It loses most ", longest.second, '.');
  }
  return Finding{"straggler",
                 concat("Rank ", name_rank(summary, suspect), " is slower than the rest"), evidence,
                 "Give it the same work as the others: look for larger batches, or for logging and "
                 "checkpoints that only it does. If the work is even, look at its host: other "
                 "processes, fewer cores, a slow disk or a throttled GPU."};
}

MaybeFinding find_bound_by_communication(const Report& report) {
  const Summary& summary = report.summary;
  const Sums& step = summary.step;
  if (summary.size < 2) return {};
  const double exposed = step.communication() - (step[Sum::Small] - step[Sum::SmallWaiting]);
  std::string evidence =
      concat("Communication that backward does not hide takes ", of_step(summary, step, exposed));
  double cost = exposed;
  if (report.comparison) {
    const Summary& before = report.comparison->baseline;
    cost += std::clamp(step[Sum::Backward] - before.step[Sum::Backward], 0.0, step.hidden());
    evidence += concat(". With it, backward takes ", as_time(step[Sum::Backward] + exposed), " on ",
                       counted(summary.size, "rank"), ", against ",
                       as_time(before.step[Sum::Backward] + before.step.communication()), " on ",
                       before.size);
  } else if (step[Sum::Backward] > 0) {
    evidence += concat(", and backward itself ", as_time(step[Sum::Backward]));
  }
  const bool rivals_backward = step[Sum::Backward] > 0 && cost >= step[Sum::Backward] / 2;
  if (step.share(cost) < (rivals_backward ? 0.2 : 1.0 / 3)) {
    // NCCL's kernels also run while they wait for a slow rank.
    if (!summary.on_gpus() || report.straggler || step.share(step[Sum::Moving]) < 0.6) return {};
    evidence =
        concat("The GPUs have a batch under way for ", of_step(summary, step, step[Sum::Moving]));
  }
  if (step[Sum::Batches] <= 0 ||
      (summary.basis == Basis::Whole && step[Sum::Batches] < kLeastRepeats))
    return {};
  return Finding{
      "communication_bound",
      "The job is bound by communication, so more ranks will not shorten backward",
      concat(evidence, ". Each rank exchanges ", as_bytes(step[Sum::BatchBytes]),
             summary.basis == Basis::Whole ? " in all." : " in a step."),
      "Compute more for each reduction, with a larger batch or by accumulation over several "
      "backward passes. Between hosts, set the optimizer's compression to FP16 or BF16."};
}

MaybeFinding find_no_gradients(const Summary& summary) {
  const bool trains =
      summary.backwards >= kLeastRepeats ||
      (!summary.sees_autograd && (summary.steps >= kLeastRepeats || summary.is_whole_run));
  if (summary.size < 2 || summary.has_gradients || !trains) return {};
  return Finding{
      "no_gradients", "No gradient was ever reduced, so each rank trains a model of its own",
      concat("The job has ", counted(summary.size, "rank"),
             summary.backwards > 0
                 ? concat(", each of which ran backward ", counted(summary.backwards, "time"))
                 : "",
             ", but none waited for a reduction that could be of the gradients."),
      "Wrap the optimizer in a halay::DistributedOptimizer, and call step() on that, not on the "
      "inner one."};
}

MaybeFinding find_too_many_threads(const Summary& summary) {
  std::map<int, double> threads;
  std::map<int, std::vector<int>> ranks;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.cores == 0) continue;
    threads[rank.machine] += rank.threads;
    ranks[rank.machine].push_back(number);
  }
  for (const auto& [machine, count] : threads) {
    const auto cpus =
        static_cast<double>(std::ranges::count(summary.machines.at(machine).used, true));
    if (count <= cpus) continue;
    return Finding{"too_many_threads", "There are more compute threads than cores",
                   concat("On ", as_name(summary.ranks.at(ranks[machine].front()).host), ", ",
                          counted(count, "thread"), " of ", format_ranks(ranks[machine]),
                          " take turns on ", counted(cpus, "hardware thread"), '.'),
                   "Start the ranks through halayrun, which shares the cores out, and set neither "
                   "OMP_NUM_THREADS nor torch::set_num_threads(). Run no more ranks than cores."};
  }
  return {};
}

MaybeFinding find_pinned(const Summary& summary) {
  std::map<int, double> idle;
  for (const auto& [number, machine] : summary.machines) {
    for (std::size_t cpu = 0; cpu < machine.offered.size(); ++cpu) {
      if (machine.offered[cpu] && (cpu >= machine.used.size() || !machine.used[cpu]))
        ++idle[number];
    }
  }
  std::vector<int> pinned;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.cores == 1 && idle.contains(rank.machine)) pinned.push_back(number);
  }
  if (pinned.empty()) return {};
  const RankSummary& first = summary.ranks.at(pinned.front());
  return Finding{"pinned", "A rank is pinned to one core while others stand idle",
                 concat("Only one core is open to ", pinned.size() > 1 ? "each of " : "",
                        format_ranks(pinned), ". On ", as_name(first.host), ", no rank may use ",
                        counted(idle[first.machine], "hardware thread"), " that the launcher has."),
                 "Start the ranks through halayrun, which shares all cores out, or give mpirun "
                 "--bind-to none."};
}

MaybeFinding find_small_collective(const Summary& summary) {
  const Sums& step = summary.step;
  const double repeats = step[Sum::SmallOps] * (summary.basis == Basis::Whole ? 1 : summary.steps);
  if (summary.size < 2 || summary.tensors.empty() || repeats < kLeastRepeats ||
      step.share(step[Sum::Small]) < kNotableShare) {
    return {};
  }
  const auto worst =
      std::ranges::max_element(summary.tensors, {}, [](const auto& t) { return t.cost.small; });
  return Finding{
      "small_collective",
      "A small blocking collective in the loop makes the ranks wait for each other",
      concat("Ranks are blocked for ", of_step(summary, step, step[Sum::Small]), " in ",
             counted(step[Sum::SmallOps], "op"), " of 4 KiB or less, most of all in ",
             as_name(worst->name), '.'),
      worst->name.starts_with("sync_batch_norm")
          ? "SyncBatchNorm makes ranks meet twice in each layer. Unless a rank's batch is tiny, "
            "use plain batch norm."
          : "If it is a loss or a metric, add it up on each rank and reduce it every hundred "
            "steps, or use the _async form and wait in the next step. If these are gradients, let "
            "a DistributedOptimizer fuse them. A loop needs no barrier()."};
}

MaybeFinding find_shared_gpu(const Summary& summary) {
  std::map<std::string_view, std::vector<int>> users;
  for (const auto& [number, rank] : summary.ranks) {
    if (!rank.gpu.empty()) users[rank.gpu].push_back(number);
  }
  for (const auto& [gpu, ranks] : users) {
    if (ranks.size() < 2) continue;
    return Finding{
        "shared_gpu", "Several ranks share one GPU",
        concat("The GPU ", as_name(gpu), " serves ", format_ranks(ranks),
               ", which take turns on it."),
        "Put the model and the data on halay::device(), not on torch::kCUDA. Start one rank for "
        "each GPU, and see that CUDA_VISIBLE_DEVICES hides none."};
  }
  return {};
}

MaybeFinding find_unsharded(const Report& report) {
  if (!report.comparison) return {};
  const Comparison& c = *report.comparison;
  if (c.work == Comparison::Work::Step || report.summary.size <= c.baseline.size ||
      std::abs(c.steps_after / c.steps_before - 1) > 0.05 || c.speed_up > 1.15 ||
      report.summary.step.compute() < 0.8 * c.baseline.step.compute()) {
    return {};
  }
  return Finding{
      "unsharded", "More ranks are no faster, because each runs the whole data set",
      concat(c.work == Comparison::Work::Epoch ? "An epoch" : "The run", " has ",
             counted(c.steps_after, "step"), " on ", counted(report.summary.size, "rank"), ", and ",
             rounded(c.steps_before), " on ", c.baseline.size, '.'),
      "Give each rank its share of the data with halay::DistributedSampler. If the ranks have "
      "different data already, divide the number of steps by halay::size()."};
}

// On GPUs the host may wait for the device anywhere, so there only the user's spans count.
MaybeFinding find_outside(const Summary& summary) {
  if (summary.basis == Basis::Whole || summary.backwards == 0) return {};
  std::vector<int> ranks;
  Sums step;
  for (const auto& [number, rank] : summary.ranks) {
    if (!is_much_outside(rank.step, rank.step[Sum::Other]) ||
        rank.step[Sum::StepsOutside] < std::max(0.1, (kLeastRepeats - 0.5) / rank.steps)) {
      continue;
    }
    ranks.push_back(number);
    step.add(rank.step);
  }
  if (ranks.empty()) return {};
  step = step / static_cast<double>(ranks.size());
  // The spans' costs are means over all ranks.
  const double in_span =
      summary.spans.empty()
          ? 0
          : std::min(summary.spans.front().cost.time * static_cast<double>(summary.ranks.size()) /
                         static_cast<double>(ranks.size()),
                     step[Sum::Other]);
  if (summary.on_gpus() && !is_much_outside(step, in_span)) return {};
  const bool is_known = in_span >= step[Sum::Other] / 2;
  return Finding{
      "outside", "Time goes to something outside forward, backward and communication",
      concat("On ", format_ranks(ranks), " it takes ", of_step(summary, step, step[Sum::Other]),
             is_known ? concat(", of which the span ", as_name(summary.spans.front().name), " has ",
                               as_time(in_span))
                      : "",
             '.'),
      concat(is_known || step[Sum::Update] > 0
                 ? ""
                 : "Without a DistributedOptimizer, that includes your optimizer's step. ",
             is_known ? "" : "Put a halay::Span around each suspect, to see which it is. ",
             "If it is the loading of data, give the data loader workers, so that it runs beside "
             "the training.")};
}

}  // namespace

Report make_report(Summary summary, std::optional<Comparison> comparison) {
  Report report{std::move(summary), std::move(comparison), {}, {}};
  const Summary& s = report.summary;
  const MaybeFinding straggler = find_straggler(s, report.straggler);
  // Wrong training first, and causes before their effects.
  for (const MaybeFinding& found :
       {find_no_gradients(s), find_unsharded(report), find_shared_gpu(s), find_too_many_threads(s),
        find_pinned(s), straggler, find_outside(s), find_bound_by_communication(report),
        straggler ? MaybeFinding() : find_small_collective(s)}) {
    if (found) report.findings.push_back(*found);
  }
  return report;
}

}  // namespace halay::report
