#include "timeline/report/load/collector.h"

#include <span>
#include <utility>

#include "support/text.h"
#include "timeline/record/events.h"
#include "timeline/report/summary/pause_list.h"

namespace halay::report {
namespace {

constexpr std::uint64_t kEventsBeforeARank = 10'000;
constexpr std::size_t kLongestLabel = 256, kLongestName = 4200, kLongestError = 400;
constexpr double kMostCpus = 8192;
constexpr double kSmallBytes = 4096;
constexpr std::size_t kMostOpenWaits = 128, kMostDescribed = 100;

int whole_number(double value) {
  return static_cast<int>(std::min(value, 1e9));
}

void mark_cpus(std::vector<bool>& cpus, const Field* list) {
  if (list == nullptr) return;
  for (const double number : list->numbers) {
    if (number >= kMostCpus) continue;
    const auto cpu = static_cast<std::size_t>(number);
    if (cpu >= cpus.size()) cpus.resize(cpu + 1);
    cpus[cpu] = true;
  }
}

// Such as "train.py:12", which is what the ops of torch.distributed are named after.
bool is_place_in_script(std::string_view name) {
  const std::size_t colon = name.find_last_not_of("0123456789");
  return colon != std::string_view::npos && colon + 1 < name.size() &&
         name.substr(0, colon + 1).ends_with(".py:");
}

// One line of a script may make several kinds of collective, as FSDP's backward does.
std::string line_for(std::string_view name, const Fields& args) {
  if (name.starts_with("unnamed.")) return "(unnamed)";
  name = name.substr(0, kLongestName);
  if (!is_place_in_script(name)) return std::string(name);
  return concat(args.text("collective").substr(0, kLongestLabel), " at ", name);
}

bool is_halays_own(std::string_view name) {
  return !is_place_in_script(name) && (name.starts_with("optimizer.") ||
                                       name.starts_with("grad.") || name.starts_with("halay."));
}

// A sparse gradient travels in allgathers.
bool reduces_gradients(std::string_view name, const Fields& args) {
  return is_halays_own(name) && args.text("collective").find("reduce") != std::string_view::npos &&
         (name.starts_with("grad.") || name.starts_with("optimizer.gradients") ||
          name.starts_with("optimizer.factors"));
}

bool gathers_weights(std::string_view name, const Fields& args) {
  return name.starts_with("optimizer.weights.") && args.text("collective") == "allgather";
}

// What each rank's link carries for each byte of the op, as NCCL's tests count it.
double bus_factor(std::string_view collective, double members) {
  if (members < 2) return 0;
  if (collective.starts_with("broadcast") || collective == "reduce") return 1;
  return (collective == "allreduce" ? 2 : 1) * (members - 1) / members;
}

// A member's share of what its host must send for each byte of the op. The ranks of a host can
// combine their data first, except in an alltoall.
double link_factor(std::string_view collective, double members, double hosts) {
  const double sharing = collective == "alltoall" ? 1 : std::max(members / hosts, 1.0);
  return bus_factor(collective, hosts) / sharing;
}

Sum sum_for_stage(std::string_view name) {
  if (name == "FORWARD") return Sum::Forward;
  if (name == "BACKWARD") return Sum::Backward;
  if (name == "SYNCHRONIZE") return Sum::Synchronize;
  if (name == "UPDATE") return Sum::Update;
  return Sum::Other;
}

[[noreturn]] void throw_foreign() {
  throw BadFile("it is a trace, but not Halay's: no process in it has a \"halay_format\"");
}

[[noreturn]] void throw_reordered() {
  throw BadFile("its events have been sorted or reordered; give the file as Halay wrote it");
}

std::vector<CostTable::Line> for_each_step(std::vector<CostTable::Line> lines, double steps) {
  for (auto& [name, c] : lines) {
    c = {c.count / steps, c.bytes / steps, c.time / steps, c.waiting / steps, c.small / steps};
  }
  std::erase_if(lines, [](const CostTable::Line& line) {
    return line.cost.count == 0 && line.cost.waiting + line.cost.small < 0.5;
  });
  std::ranges::sort(lines, {}, [](const CostTable::Line& line) {
    return std::pair(-line.cost.time - line.cost.waiting, std::string_view(line.name));
  });
  return lines;
}

}  // namespace

void Collector::take(const TraceEvent& event) {
  const std::string_view phase = event.own.text("ph"), name = event.own.text("name");
  if (phase == "e") return;
  const int number = whole_number(event.own.number("pid")) - 1;
  const Fields& args = event.args;
  if (phase == "M" && name == "process_name") take_process(number, args);
  const auto found = ranks_.find(number);
  if (found == ranks_.end()) {
    had_unknown_rank_ |= event.own.text("cat") == "training";
    if (ranks_.empty() && ++events_ > kEventsBeforeARank) {
      if (had_unknown_rank_) throw_reordered();
      throw_foreign();
    }
    return;
  }
  take_known(found->second, event);
}

void Collector::take_of_rank(int number, const TraceEvent& event) {
  if (event.own.text("ph") != "e") take_known(ranks_.at(number), event);
}

void Collector::take_known(Rank& rank, const TraceEvent& event) {
  const std::string_view phase = event.own.text("ph"), name = event.own.text("name");
  const Fields& args = event.args;
  if (phase == "M") {
    if (args.find("uuid") != nullptr) rank.summary.gpu = args.text("uuid").substr(0, kLongestLabel);
    return;
  }

  rank.filter.see(event);
  const std::string_view category = event.own.text("cat");
  const double begin = event.own.number("ts");
  const double length = event.own.number("dur", args.number("duration_us"));
  rank.begin = std::min(rank.begin, begin);
  rank.end = std::max(rank.end, begin + length);
  if (phase == "i") {
    take_instant(rank, name, args);
  } else if (phase == "C") {
    if (name == "CPU_PERCENT") take_sample(rank, begin, args);
  } else if (category == "training") {
    take_stage(rank, name, begin + length, length, args);
  } else if (category == "elastic" && name == "COMMIT") {
    costs_.add(rank.number, CostTable::Kind::Span, "commit", {.count = 1, .time = length});
  } else if (category == "blocked") {
    take_wait(rank, begin, length, args);
  } else if (args.find("duration_us") != nullptr) {  // Else it is a phase inside one of these.
    if (category == "tensor") take_tensor(rank, name, args);
    if (args.find("error") != nullptr) take_error(rank, begin + length, args.text("error"));
    if (args.find("peer") != nullptr) take_paired(rank, name, begin + length, args);
    if (category == "batch") take_batch(rank, begin, args);
    if (category == "user") take_span(rank, name, args);
  }
}

void Collector::take_process(int number, const Fields& args) {
  const double format = args.number("halay_format");
  if (format == 0) return;
  if (had_unknown_rank_) throw_reordered();
  if (format > timeline::kElasticFormat) {
    throw BadFile(concat("it has the format ", format, ", and this halay-report reads up to ",
                         timeline::kElasticFormat, "; use that of the Halay that wrote it"));
  }
  if (format == timeline::kElasticFormat) throw_reordered();  // See RoundSplitter::is_start().
  add_rank(number, args);
}

void Collector::add_rank(int number, const Fields& args) {
  whole_.size = std::max({whole_.size, whole_number(args.number("ranks")), number + 1});
  if (number < 0 || whole_.size > kMostRanks) {
    throw BadFile(concat("its ranks must lie between 0 and ", kMostRanks - 1));
  }
  Rank& rank = ranks_[number];
  rank.number = number;
  rank.summary.host = args.text("host").substr(0, kLongestLabel);
  rank.summary.machine = whole_number(args.number("machine")) % kMostRanks;
  rank.summary.cores = whole_number(args.number("cores"));
  Machine& machine = whole_.machines[rank.summary.machine];
  mark_cpus(machine.used, args.find("cpus"));
  mark_cpus(machine.offered, args.find("launcher_cpus"));
  if (const Field* cpus = args.find("cpus")) {
    rank.summary.cpus = cpus->numbers.size();
    std::string list;
    for (const double cpu : cpus->numbers) list += std::to_string(whole_number(cpu)) + ' ';
    rank.summary.cpus_hash = hash_of(list);
  }
  // In a job of both languages, rank 0's counts.
  for (const Language language : {Language::Cpp, Language::Python}) {
    if (args.text("language") == name_of(language) && (number == 0 || !whole_.language))
      whole_.language = language;
  }
  whole_.fusion_threshold = args.number("fusion_threshold");
  whole_.sees_autograd = args.number("sees_autograd") > 0;
  whole_.from_init = args.number("from_init") > 0;
}

void Collector::take_stage(Rank& rank, std::string_view name, double end, double length,
                           const Fields& args) {
  if (end + 1 < std::exchange(rank.stages_until, end)) throw_reordered();
  if (name == "STEP") {
    mark(rank, Basis::Steps, end);
    return;
  }
  const Sum stage = sum_for_stage(name);
  const auto later =
      std::ranges::find_if(rank.waits, [&](const Wait& wait) { return wait.end > end; });
  for (const Wait& wait : std::span(rank.waits.begin(), later)) length -= wait.length;
  rank.waits.erase(rank.waits.begin(), later);
  rank.sums[stage] += std::max(length, 0.0);
  rank.has_run_model |= stage == Sum::Forward || stage == Sum::Backward;
  if (stage == Sum::Other && !rank.has_run_model)
    rank.sums[Sum::BeforeModel] += std::max(length, 0.0);
  rank.sums[Sum::C10dOps] += args.number("c10d_ops");
  if (stage == Sum::Other) rank.sums[Sum::C10dOpsOutside] += args.number("c10d_ops");
  rank.summary.threads = std::max(rank.summary.threads, whole_number(args.number("threads")));
  if (stage == Sum::Synchronize) rank.gradients.see_synchronize();
  if (std::exchange(rank.last_stage, stage) != Sum::Update && stage == Sum::Synchronize)
    ++rank.sums[Sum::OwnSynchronizes];
  if (stage == Sum::Forward) rank.backward_end = HUGE_VAL;
  if (stage != Sum::Backward) return;
  rank.backward_end = end;
  ++rank.backwards;
  rank.loaders.see_backward();
  if (whole_.backward_place.empty())
    whole_.backward_place = args.text("place").substr(0, kLongestLabel);
  rank.gradients.see_backward(args.number("gradient_bytes"));
  if (rank.basis != Basis::Steps) mark(rank, Basis::Backwards, end);
}

void Collector::take_wait(Rank& rank, double begin, double length, const Fields& args) {
  const std::string_view name = args.text("tensor");
  const double blocked = rank.blocked.add(begin, length);
  const double waiting = std::clamp(args.number("waiting_us") - (length - blocked), 0.0, blocked);
  const bool is_bucket = args.number("future") > 0;
  if (is_bucket) rank.gradients.see_future_wait();
  const bool small = args.number("bytes") <= kSmallBytes && !is_halays_own(name) && !is_bucket;
  if (rank.waits.size() < kMostOpenWaits) rank.waits.emplace_back();
  rank.waits.back() = {begin + length, rank.waits.back().length + blocked};
  ++rank.all_waits;
  if (begin + length + 1 < rank.stages_until) ++rank.misplaced_waits;
  rank.sums[Sum::Blocked] += blocked;
  rank.sums[Sum::Waiting] += waiting;
  if (reduces_gradients(name, args) || name.starts_with("optimizer.step"))
    rank.sums[Sum::GradientBlocked] += blocked - waiting;
  if (gathers_weights(name, args)) rank.sums[Sum::GatherBlocked] += blocked - waiting;
  if (small) {
    rank.sums[Sum::Small] += blocked;
    rank.sums[Sum::SmallWaiting] += waiting;
    ++rank.sums[Sum::SmallOps];
  }
  costs_.add(rank.number, CostTable::Kind::Tensor, line_for(name, args),
             {.waiting = waiting, .small = small ? blocked : 0});
  if (const double last = args.number("last_rank", kMostRanks); waiting > 0 && last < kMostRanks) {
    costs_.add(rank.number, CostTable::Kind::Rank, std::to_string(whole_number(last)),
               {.count = 1, .waiting = waiting});
    if (waiting > whole_.longest_wait.length)
      whole_.longest_wait = {rank.number, whole_number(last), waiting, line_for(name, args)};
  }
}

void Collector::take_instant(Rank& rank, std::string_view name, const Fields& args) {
  if (name == "EVENTS_DROPPED") rank.dropped = args.number("count");
  if (name == "EXIT") rank.summary.exit_status = whole_number(args.number("status"));
  if (name == "OPTIMIZER") take_optimizer(rank, args);
  if (name == "TORCH_DISTRIBUTED") {
    whole_.uses.process_group |= args.text("uses") == "process_group";
    whole_.uses.ddp |= args.text("uses") == "ddp";
    whole_.uses.fsdp |= args.text("uses") == "fsdp";
  }
  if (name == "AFFINITY_CHANGED") rank.summary.cpus = 0;
  if (name != "TIMELINE_END" && name != "ROUND_END") return;
  rank.summary.ending = args.text("reason").substr(0, kLongestLabel);
  rank.all_steps = args.number(rank.basis == Basis::Steps ? "steps" : "backwards");
  // RDMA bypasses an interface's counters, so the busiest one may have carried only chatter.
  if (args.number("link_bytes") > rank.sums[Sum::LinkBytes] / 2) {
    rank.summary.link = {std::string(args.text("link").substr(0, kLongestLabel)),
                         args.number("link_mbits") * 1e6 / 8};
  }
  epochs_[1] += args.number("epochs");
  epoch_steps_[1] += args.number("epoch_steps");
}

// A sample covers the time since the one before, and counts for the step in which it ends.
void Collector::take_sample(Rank& rank, double time, const Fields& args) {
  const double length = std::max(time - std::exchange(rank.sampled_until, time), 0.0);
  rank.sums[Sum::Sampled] += length;
  rank.sums[Sum::Running] += length * args.number("running") / 100;
  rank.sums[Sum::CoreWait] += length * args.number("waiting") / 100;
  rank.sums[Sum::LongestCoreWait] += length * args.number("longest_waiting") / 100;
  rank.sums[Sum::AllProcesses] += length * args.number("all_processes") / 100;
}

void Collector::take_error(const Rank& rank, double time, std::string_view error) {
  error = error.substr(0, error.find('\n'));
  const FailedOp op{rank.number, time, rank.marks > 0 ? rank.marks + 1 : 0,
                    std::string(error.substr(0, kLongestError))};
  if (!whole_.last_failed_op || time > whole_.last_failed_op->time) whole_.last_failed_op = op;
  if (!whole_.left_alone && error.ends_with("which has left the job.")) whole_.left_alone = op;
}

void Collector::take_optimizer(Rank& rank, const Fields& args) {
  whole_.has_distributed_optimizer = true;
  whole_.optimizers.add(args.text("suffix"), args.text("name"));
  OptimizerFacts facts(args);
  rank.is_warming_up |=
      facts.exchange == OptimizerFacts::Exchange::LowRank && !rank.has_sent_factors;
  if (whole_.optimizer_facts.size() < kMostDescribed) {
    whole_.optimizer_facts.emplace(args.text("suffix").substr(0, kLongestLabel), std::move(facts));
  }
}

void Collector::take_tensor(Rank& rank, std::string_view name, const Fields& args) {
  rank.gradients.see_tensor(name, args);
  if (args.find("batch") == nullptr) return;
  if (reduces_gradients(name, args)) rank.gradient_bytes += args.number("bytes");
  if (gathers_weights(name, args)) rank.weight_bytes += args.number("bytes");
  rank.has_sent_factors |= name.starts_with("optimizer.factors.");
}

// A batch may have other ops too.
void Collector::take_optimizers_part(Rank& rank, double begin, double time, const Fields& batch) {
  const double bytes = batch.number("bytes");
  rank.sums[Sum::GatherBytes] += std::min(std::exchange(rank.weight_bytes, 0), bytes);
  const double payload = std::min(std::exchange(rank.gradient_bytes, 0), bytes);
  if (payload <= 0) return;
  const double traffic = batch.text("collective") == "allreduce" ? payload : payload / 2;
  rank.sums[Sum::GradientTime] += time * payload / bytes;
  rank.sums[Sum::GradientPayload] += payload;
  rank.sums[Sum::GradientBytes] += traffic;
  ++rank.sums[Sum::GradientBatches];
  if (begin < rank.backward_end) return;
  rank.sums[Sum::LateTime] += time * payload / bytes;
  rank.sums[Sum::LateBytes] += traffic;
}

void Collector::take_batch(Rank& rank, double begin, const Fields& args) {
  const double bytes = args.number("bytes"),
               time = rank.moving.add(begin, args.number("duration_us"));
  rank.sums[Sum::Moving] += time;
  const double on_bus = bytes * bus_factor(args.text("collective"), args.number("members"));
  rank.sums[Sum::BusBytes] += on_bus;
  // Some of an eager batch's data may have travelled before it began.
  const bool shows_a_rate = bytes > kSmallBytes && args.number("eager") == 0;
  if (shows_a_rate) {
    rank.sums[Sum::BulkBytes] += on_bus;
    rank.sums[Sum::BulkTime] += time;
  }
  if (const double hosts = args.number("hosts"); hosts > 1 && shows_a_rate) {
    rank.sums[Sum::LinkTime] += rank.between_hosts.add(begin, args.number("duration_us"));
    rank.sums[Sum::LinkBytes] +=
        bytes * link_factor(args.text("collective"), args.number("members"), hosts);
    rank.sums[Sum::LinkPayload] += bytes;
  }
  take_optimizers_part(rank, begin, time, args);
  rank.sums[Sum::BatchBytes] += bytes;
  rank.sums[Sum::BatchTensors] += args.number("count");
  ++rank.sums[Sum::Batches];
  const Field *names = args.find("tensors"), *sizes = args.find("sizes");
  if (names == nullptr || sizes == nullptr || bytes < 1) return;
  for (std::size_t i = 0; i < std::min(names->texts.size(), sizes->numbers.size()); ++i) {
    costs_.add(rank.number, CostTable::Kind::Tensor, line_for(names->texts[i], args),
               {.count = 1, .bytes = sizes->numbers[i], .time = time * sizes->numbers[i] / bytes});
  }
}

// A link carries both directions at once, so of two ops that move together only one counts.
void Collector::take_paired(Rank& rank, std::string_view name, double end, const Fields& args) {
  ++rank.sums[Sum::PairedOps];
  const double length = args.number("moving_us"), bytes = args.number("bytes");
  const double time = length > 0 ? rank.moving.add(end - length, length) : 0;
  costs_.add(rank.number, CostTable::Kind::Tensor, line_for(name, args),
             {.count = 1, .bytes = bytes, .time = time});
  if (time <= 0) return;
  rank.sums[Sum::Moving] += time;
  rank.sums[Sum::BusBytes] += bytes * time / length;
  if (bytes <= kSmallBytes) return;
  rank.sums[Sum::BulkBytes] += bytes * time / length;
  rank.sums[Sum::BulkTime] += time;
}

void Collector::take_span(Rank& rank, std::string_view name, const Fields& args) {
  if (name == "DataLoader") rank.loaders.see_batch(args);
  if (const double steps = args.number("steps"); name == "epoch" && steps > 0) {
    ++epochs_[0];
    epoch_steps_[0] += steps;
  }
  if (args.number("outside") == 0) return;
  costs_.add(rank.number, CostTable::Kind::Span, name.substr(0, kLongestName),
             {.count = 1, .time = args.number("duration_us")});
}

// What comes before the first mark is set-up and warm-up, and what follows the last is the end.
void Collector::mark(Rank& rank, Basis basis, double time) {
  rank.sums[Sum::Time] = time;
  rank.has_run_model = false;
  Sums step = rank.sums - std::exchange(rank.at_last_mark, rank.sums);
  const bool is_warm_up = rank.is_warming_up && basis == Basis::Steps;
  if (is_warm_up) rank.is_warming_up = !rank.has_sent_factors;
  if (std::exchange(rank.basis, basis) != basis) {
    rank.marks = 1;
    rank.steps = {};
    costs_.settle(rank.number, Basis::Whole);
    return;
  }
  if (is_much_outside(step, step[Sum::Other])) ++step[Sum::StepsOutside];
  if (step.share(step.waiting()) >= kNotableShare) ++step[Sum::StepsWaiting];
  if (step[Sum::BulkBytes] > 0 || step[Sum::C10dOps] > 0) ++step[Sum::StepsReducing];
  step[Sum::C10dOpsOutside] = std::min(step[Sum::C10dOpsOutside], 1.0);
  (is_warm_up ? rank.warm_up : rank.steps).add(++rank.marks, step);
  costs_.settle(rank.number, basis, is_warm_up ? kWarmUpBin : bin_of(step.time()));
  if (is_warm_up) whole_.low_rank_warm_up = std::max(whole_.low_rank_warm_up, rank.marks);
  if (basis < plotted_) return;
  if (std::exchange(plotted_, basis) != basis) series_ = {};
  series_.add(static_cast<std::size_t>(rank.marks) - 2, step);
}

// If the warm-up is all that there is, it has to do for the figures.
void Collector::settle_warm_up(Summary& summary) {
  const auto has_steps = [](const auto& rank) {
    return rank.second.basis == Basis::Steps && !rank.second.steps.bins().empty();
  };
  if (summary.low_rank_warm_up == 0 || std::ranges::any_of(ranks_, has_steps)) return;
  summary.ends_in_low_rank_warm_up = true;
  summary.low_rank_warm_up = 0;
  for (auto& [number, rank] : ranks_) rank.steps = rank.warm_up;
}

Summary Collector::finish() {
  if (ranks_.empty()) throw_foreign();
  // Several backward passes may have been followed by only one step.
  if (std::ranges::none_of(ranks_,
                           [&](const auto& rank) { return rank.second.basis == plotted_; })) {
    plotted_ = Basis::Whole;
    series_ = {};
  }
  Summary summary = std::move(whole_);
  summary.basis = plotted_;
  settle_warm_up(summary);
  for (auto& [number, rank] : ranks_) {
    if (rank.misplaced_waits > std::max(rank.all_waits / 2, 2.0)) throw_reordered();
    summary.endings.insert(rank.summary.ending);
    rank.summary.whole_loader = rank.loaders.loader();
    summary.ranks[number] = std::move(rank.summary);
    summary.steps = std::max(summary.steps, rank.basis >= plotted_ ? rank.marks : 0);
    summary.backwards = std::max(summary.backwards, rank.backwards);
    summary.dropped += rank.dropped;
    summary.all_steps = std::max({summary.all_steps, summary.steps, rank.all_steps});
    summary.has_gradients |= rank.gradients.has_reduced();
    summary.handles_model |= rank.gradients.handles_model();
    summary.filtered |= rank.filter.filtered();
    summary.has_all_waits &= rank.filter.has_all_waits();
    summary.c10d_ops = std::max(summary.c10d_ops, rank.sums[Sum::C10dOps]);
  }
  std::map<int, const StepHistogram*> histograms;
  for (const auto& [number, rank] : ranks_) {
    if (rank.basis == plotted_) histograms[number] = &rank.steps;
  }
  summary.pauses = list_pauses(summary, histograms, costs_);

  const Bins usual = summary.usual_bins(summary.pauses);
  StepGroup all;
  double steps = 0;
  for (const auto& [number, rank] : ranks_) {
    StepGroup own;
    if (plotted_ == Basis::Whole) {
      own = {rank.sums, 1, {}};
      own.sums[Sum::Time] = std::max(rank.end - rank.begin, 0.0);
    } else if (rank.basis == plotted_) {
      own = rank.steps.in(usual);
      const StepGroup with_pauses = rank.steps.in(~Bins());
      all.sums.add(with_pauses.sums);
      all.count += with_pauses.count;
      summary.time_in_steps = std::max(summary.time_in_steps, with_pauses.sums.time());
    }
    summary.ranks[number].steps = own.count;
    summary.ranks[number].step = own.mean();
    summary.step.add(own.sums);
    steps += own.count;
  }
  summary.step = summary.step / steps;
  summary.step_with_pauses = all.mean().time();
  summary.is_whole_run = summary.from_init && summary.endings == std::set<std::string>{"shutdown"};
  for (const int source : {0, 1}) {
    if (epochs_[source] >= 1 && epoch_steps_[source] >= 1)
      summary.steps_per_epoch = epoch_steps_[source] / epochs_[source];
  }
  summary.tensors = for_each_step(costs_.lines(CostTable::Kind::Tensor, plotted_, usual), steps);
  summary.spans = for_each_step(costs_.lines(CostTable::Kind::Span, plotted_, usual), steps);
  for (const auto& [name, cost] : costs_.lines(CostTable::Kind::Rank, plotted_, usual)) {
    summary.blame[std::stoi(name)] = cost;
  }
  summary.series = series_.means();
  summary.steps_per_point = series_.steps_per_point();
  return summary;
}

}  // namespace halay::report
