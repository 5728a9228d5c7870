// What slows down every step.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

using Exchange = OptimizerFacts::Exchange;

constexpr double kLeastLag = 200;  // Microseconds.
// Shares of a link's speed. The headers of TCP take about 5%.
constexpr double kFullLink = 0.85, kSlowLink = 0.6;

std::string of_step(const Summary& summary, const Sums& step, double time) {
  return concat(as_time(time), summary.basis == Basis::Whole ? " in all" : " a step", " (",
                as_percent(step.share(time)), ')');
}

std::string name_rank(const Summary& summary, int rank) {
  return concat(rank, " on ", as_name(summary.ranks.at(rank).host));
}

// People divide a tensor's size by its time, and compare that with the link's speed.
std::string explain_link_rate(const Summary& summary, double rate) {
  const Sums& step = summary.step;
  const double of_tensors = step[Sum::LinkPayload] / step[Sum::LinkTime] * 1e6;
  if (of_tensors > 0.9 * rate) return {};
  return concat(" The tensors' size over their time is only ", as_bit_rate(of_tensors),
                ", because an allreduce among N hosts makes each send 2(N-1)/N times its bytes.");
}

std::string describe_link_use(const Summary& summary) {
  const std::optional<double> rate = summary.link_bytes_per_second();
  if (!rate) return {};
  const std::optional<Link> link = summary.slowest_link();
  return concat(
      " A host sends ", as_bit_rate(*rate), " meanwhile",
      link && *rate >= kFullLink * link->bytes_per_second ? ", so its link is full." : ".",
      explain_link_rate(summary, *rate));
}

// What the job's exchange spends that a plain allreduce would not.
std::string explain_exchange(const Summary& summary) {
  const Sums& step = summary.step;
  if (step[Sum::GatherBytes] > 0) {
    return concat(" The sharded update then gathers ", as_bytes(step[Sum::GatherBytes]),
                  " of weights",
                  summary.on_gpus() ? "" : ", in " + as_time(step[Sum::GatherBlocked]), '.');
  }
  if (!summary.uses_exchange(Exchange::LowRank) || summary.on_gpus()) return {};
  return concat(
      " The optimizer's own work, with the arithmetic of PowerSGD, counts as communication and "
      "takes ",
      as_time(step[Sum::Synchronize]), '.');
}

std::string advise_on_exchange(const Summary& summary) {
  const Sums& step = summary.step;
  if (summary.uses_exchange(Exchange::LowRank)) {
    if (summary.ends_in_low_rank_warm_up) return " Record more steps to see what PowerSGD saves.";
    return step[Sum::Synchronize] > step[Sum::GradientBlocked] && !summary.on_gpus()
               ? " PowerSGD computes for longer than it sends. Unless the link is slow, the job "
                 "may be faster without it."
               : " A lower rank of PowerSGD sends less.";
  }
  std::string advice;
  if (!summary.sends_16_bits()) {
    advice = concat(" Between hosts, give the optimizer ",
                    summary.in_language(".compression = halay::Compression::Fp16",
                                        "compression=hvd.Compression.fp16"),
                    '.');
  }
  // An update of 1/N saves N-1 times what it takes.
  const bool averages_whole = step[Sum::GradientBytes] > 0.75 * step[Sum::GradientPayload];
  const double loss = step[Sum::GatherBlocked] - step[Sum::Update] * (summary.size - 1);
  if (averages_whole && !summary.on_gpus() && step.share(loss) >= 0.05) {
    advice += concat(
        " The gradients are averaged whole, as after synchronize(), so the gather "
        "comes on top. Unless you need the memory, turn the sharded update off, which "
        "saves about ",
        as_time(loss), '.');
  }
  return advice;
}

std::string advise_on_communication(const Summary& summary) {
  if (!summary.speaks_torch()) {
    return "Compute more for each reduction, with a larger batch or by accumulation over several "
           "backward passes." +
           advise_on_exchange(summary);
  }
  if (summary.uses.fsdp) {
    return "Compute more for each collective, with a larger batch. If memory allows, give "
           "fully_shard() reshard_after_forward=False, and accumulate over several passes with "
           "set_requires_gradient_sync(False). A MixedPrecisionPolicy with bfloat16 halves the "
           "bytes.";
  }
  return "Compute more for each reduction, with a larger batch, or by accumulation with all passes "
         "but the last under DistributedDataParallel's no_sync(). Between hosts, halve the bytes "
         "with model.register_comm_hook(None, default_hooks.fp16_compress_hook).";
}

std::string advise_on_small_op(const Summary& summary, std::string_view name) {
  if (name.starts_with("sync_batch_norm")) {
    return "SyncBatchNorm makes ranks meet twice in each layer. Unless a rank's batch is tiny, "
           "use plain batch norm.";
  }
  if (!summary.speaks_torch()) {
    return "If it is a loss or a metric, add it up on each rank and reduce it every hundred "
           "steps, or use the _async form and wait in the next step. If these are gradients, let "
           "a DistributedOptimizer fuse them. A loop needs no barrier().";
  }
  if (name.starts_with("broadcast at ")) {
    return "If each rank can work the value out, as from the step's number or a shared seed, drop "
           "the broadcast. Otherwise send it every hundred steps, or pass async_op=True and wait "
           "in the next step. If that line calls the model, these are its buffers: give "
           "DistributedDataParallel forward_sync_buffers=False, or broadcast_buffers=False with an "
           "older torch.";
  }
  return "If it is a loss or a metric, add it up on each rank and reduce it every hundred steps, "
         "or pass async_op=True and wait in the next step. If these are gradients, let "
         "DistributedDataParallel put them into buckets. A loop needs no dist.barrier().";
}

}  // namespace

// An op stands still while any of its ranks has no core.
double time_without_cores(const Summary& summary, const ShortOfCores& ranks) {
  double share = 0;
  for (const int rank : ranks) share += summary.ranks.at(rank).step.without_core();
  return share * summary.step.time();
}

MaybeFinding find_straggler(const Summary& summary, const ShortOfCores& short_of_cores,
                            std::optional<int>& straggler) {
  // A rank whose waits are missing seems to compute all the time.
  if (!summary.has_all_waits) return {};
  const auto worst =
      std::ranges::max_element(summary.blame, {}, [](const auto& b) { return b.second.waiting; });
  if (worst == summary.blame.end() || !summary.ranks.contains(worst->first)) return {};
  const auto& [suspect, caused] = *worst;
  double all_waiting = 0;
  for (const auto& [rank, cost] : summary.blame) all_waiting += cost.waiting;
  Sums others;
  std::vector<double> computes;
  double steps_waiting = 0;
  for (const auto& [number, rank] : summary.ranks) {
    if (number == suspect || rank.steps == 0) continue;
    others.add(rank.step);
    steps_waiting = std::max(steps_waiting, std::round(rank.steps * rank.step[Sum::StepsWaiting]));
    computes.push_back(rank.step.compute());
  }
  if (computes.empty() || caused.count < kLeastRepeats) return {};
  if (summary.basis != Basis::Whole && steps_waiting < std::min(kLeastRepeats, summary.steps - 1))
    return {};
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
  const std::string title =
      concat("Rank ", name_rank(summary, suspect), " is slower than the rest");
  const double without_core = own.without_core() * own.time();
  if (short_of_cores.contains(suspect) && without_core >= (own.compute() - usual) / 2) {
    return Finding{"straggler", title,
                   concat(evidence, " It waits for a core for ", as_time(without_core), '.'),
                   "Free its cores, as above, and record again."};
  }
  if (summary.backwards > 0 && !summary.filtered.stages) {
    const std::array<std::pair<Sum, const char*>, 4> stages{{{Sum::Forward, "in forward"},
                                                             {Sum::Backward, "in backward"},
                                                             {Sum::Update, "in the update"},
                                                             {Sum::Other, "outside the model"}}};
    const auto longest =
        std::ranges::max(stages, {}, [&](const auto& s) { return own[s.first] - others[s.first]; });
    evidence += concat(" It loses most ", longest.second, '.');
  }
  return Finding{"straggler", title, evidence,
                 "Give it the same work as the others: look for larger batches, or for logging and "
                 "checkpoints that only it does. If the work is even, look at its host: other "
                 "processes, fewer cores, a slow disk or a throttled GPU."};
}

MaybeFinding find_slow_link(const Summary& summary, const ShortOfCores& short_of_cores) {
  // A shorter transfer shows the latency more than the bandwidth.
  constexpr double kLeastBytes = 256 << 10, kLeastTime = 1000;
  const Sums& step = summary.step;
  const std::optional<double> rate = summary.link_bytes_per_second();
  const std::optional<Link> link = summary.slowest_link();
  if (!rate || !link || !summary.has_all_waits || summary.filtered.batches) return {};
  const double batches = std::max(step[Sum::Batches], 1.0);
  if (step[Sum::LinkPayload] < kLeastBytes * batches || step[Sum::LinkTime] < kLeastTime) return {};
  const double used = *rate / link->bytes_per_second;
  const double lost =
      step[Sum::LinkTime] * (1 - used) - time_without_cores(summary, short_of_cores);
  if (used > kSlowLink || step.share(std::min(lost, step.communication())) < kNotableShare)
    return {};
  return Finding{
      "slow_link",
      concat("Data moves between the hosts at ", as_percent(used), " of the link's speed"),
      concat("While large batches move, a host sends ", as_bit_rate(*rate), ". The interface ",
             as_name(link->name), " reports ", as_bit_rate(link->bytes_per_second),
             ". They move for ", of_step(summary, step, step[Sum::LinkTime]), '.',
             explain_link_rate(summary, *rate)),
      "Measure the path with iperf3 --bidir, since an allreduce sends and receives at once. If "
      "that is no faster, the limit is the network's: a slower switch or host, a cloud's cap, "
      "other traffic, or a virtual interface that reports more than it has. If it is faster, leave "
      "each host a free core to move the data, and check that this is the fastest interface."};
}

MaybeFinding find_bound_by_communication(const Report& report, const ShortOfCores& short_of_cores) {
  const Summary& summary = report.summary;
  const Sums& step = summary.step;
  if (summary.size < 2 || !summary.has_all_waits || summary.filtered.batches) return {};
  const double without_cores = time_without_cores(summary, short_of_cores);
  const double exposed = step.communication() - (step[Sum::Small] - step[Sum::SmallWaiting]);
  std::string evidence =
      concat("Communication that backward does not hide takes ", of_step(summary, step, exposed));
  double cost = exposed - without_cores;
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
  if (summary.speaks_torch() && step[Sum::Synchronize] > 0) {
    evidence +=
        concat(". DistributedDataParallel waits for the reduction inside backward()",
               at_place(summary.backward_place), ", so a timer around that call shows both");
  }
  const bool rivals_backward = step[Sum::Backward] > 0 && cost >= step[Sum::Backward] / 2;
  if (step.share(cost) < (rivals_backward ? 0.2 : 1.0 / 3)) {
    // NCCL's kernels also run while they wait for a slow rank.
    if (!summary.on_gpus() || report.straggler ||
        step.share(step[Sum::Moving] - without_cores) < 0.6)
      return {};
    evidence =
        concat("The GPUs have a batch under way for ", of_step(summary, step, step[Sum::Moving]));
  }
  if (step[Sum::Batches] <= 0 ||
      (summary.basis == Basis::Whole && step[Sum::Batches] < kLeastRepeats))
    return {};
  return Finding{"communication_bound",
                 "The job is bound by communication, so more ranks will not shorten backward",
                 concat(evidence, ". Each rank exchanges ",
                        as_bytes(step[Sum::BatchBytes] - step[Sum::GatherBytes]),
                        summary.basis == Basis::Whole ? " in all." : " in a step.",
                        explain_exchange(summary), describe_link_use(summary)),
                 advise_on_communication(summary)};
}

MaybeFinding find_small_collective(const Summary& summary, const ShortOfCores& short_of_cores) {
  const Sums& step = summary.step;
  const double repeats = step[Sum::SmallOps] * (summary.basis == Basis::Whole ? 1 : summary.steps);
  if (summary.size < 2 || summary.tensors.empty() || repeats < kLeastRepeats ||
      step.share(step[Sum::Small] - time_without_cores(summary, short_of_cores)) < kNotableShare) {
    return {};
  }
  const auto worst =
      std::ranges::max_element(summary.tensors, {}, [](const auto& t) { return t.cost.small; });
  return Finding{"small_collective",
                 "A small blocking collective in the loop makes the ranks wait for each other",
                 concat("Ranks are blocked for ", of_step(summary, step, step[Sum::Small]), " in ",
                        counted(step[Sum::SmallOps], "op"), " of 4 KiB or less, most of all in ",
                        as_name(worst->name), '.'),
                 advise_on_small_op(summary, worst->name)};
}

// On GPUs the host may wait for the device anywhere, and a wait that the trace does not show may
// lie there too. Then only the user's spans count.
MaybeFinding find_outside(const Summary& summary) {
  if (summary.basis == Basis::Whole || summary.backwards == 0 || summary.filtered.stages) return {};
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
  const bool waits_in_backward = step[Sum::C10dOps] > 0 &&
                                 step[Sum::C10dOpsOutside] < step[Sum::StepsOutside] / 2 &&
                                 !summary.filtered.any();
  const bool may_wait = summary.on_gpus() || (!summary.sees_all_waits() && !waits_in_backward);
  if (may_wait && !is_much_outside(step, in_span)) return {};
  const bool is_known = in_span >= step[Sum::Other] / 2;
  return Finding{
      "outside", "Time goes to something outside forward, backward and communication",
      concat("On ", format_ranks(ranks), " it takes ", of_step(summary, step, step[Sum::Other]),
             is_known ? concat(", of which the span ", as_name(summary.spans.front().name), " has ",
                               as_time(in_span))
                      : "",
             '.'),
      concat(is_known || step[Sum::Update] > 0 ? ""
             : summary.speaks_torch()
                 ? "That includes your optimizer's step. "
                 : "Without a DistributedOptimizer, that includes your optimizer's step. ",
             is_known ? ""
                      : concat("Put ", summary.spell_span(),
                               " around each suspect, to see which it is. "),
             "If it is the loading of data, give the data loader ",
             summary.in_language("workers()", "num_workers"),
             ", so that it runs beside the training.")};
}

}  // namespace halay::report
