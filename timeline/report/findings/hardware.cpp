// Ranks that lack cores or a GPU of their own.

#include "timeline/report/findings/finders.h"
#include "timeline/report/summary/units.h"

namespace halay::report {
namespace {

// The scheduler counts the time of all processes in steps of this length.
constexpr double kSchedulerTick = 10'000;
// Halay's own thread takes turns with backward, so a rank may wait a little without any fault.
constexpr double kLargeShareWithoutCore = 1.0 / 3;

double sampled_time(const RankSummary& rank) {
  return rank.steps * rank.step[Sum::Sampled];
}

bool is_sampled(const RankSummary& rank) {
  return sampled_time(rank) > 0;
}

bool waits_for_cores(const RankSummary& rank) {
  return rank.step.without_core() >= kNotableShare;
}

// Ranks with the same hardware threads. The loads are in hardware threads.
struct CoreGroup {
  std::vector<int> ranks;
  std::size_t cpus = 0;
  double running = 0, waiting = 0;
  double others = 0;  // What processes other than ranks use of them, at least.
};

// Empty unless the file has the load of each of these ranks, which are those of one machine.
std::vector<CoreGroup> group_by_cores(const Summary& summary, const Machine& machine,
                                      const std::vector<int>& ranks) {
  std::map<std::pair<std::uint64_t, int>, CoreGroup> by_cpus;
  double all_running = 0;
  for (const int number : ranks) {
    const RankSummary& rank = summary.ranks.at(number);
    if (!is_sampled(rank)) return {};
    CoreGroup& group = by_cpus[{rank.cpus_hash, rank.cpus == 0 ? number : -1}];
    group.ranks.push_back(number);
    group.cpus = rank.cpus;
    group.running += rank.step.load(Sum::Running);
    group.waiting += rank.step.load(Sum::CoreWait);
    const double error = kSchedulerTick * std::sqrt(rank.cpus + 1) / sampled_time(rank);
    group.others += rank.step.load(Sum::AllProcesses) - error;
    all_running += rank.step.load(Sum::Running);
  }
  std::size_t cpus = 0;
  bool are_known = true;
  for (const auto& [key, group] : by_cpus) {
    cpus += group.cpus;
    are_known &= group.cpus > 0;
  }
  // Where the groups overlap, any rank may have run on a group's hardware threads.
  const bool are_apart = are_known && std::cmp_equal(cpus, std::ranges::count(machine.used, true));
  std::vector<CoreGroup> groups;
  for (auto& [key, group] : by_cpus) {
    group.others /= static_cast<double>(group.ranks.size());
    group.others -= are_apart ? group.running : all_running;
    groups.push_back(std::move(group));
  }
  return groups;
}

// The ranks' own threads also keep each other waiting, so the others must have used enough to
// explain a fair part. Several threads may have queued behind each of theirs.
bool is_crowded_by_others(const CoreGroup& group) {
  return group.others >= std::max(kNotableShare, group.waiting / 5);
}

std::string advise_on_threads(const Summary& summary, double cpus, std::size_t ranks) {
  if (!summary.speaks_torch()) {
    return concat(
        "Run no more ranks than cores. Leave it to halayrun to share the cores out: set neither "
        "OMP_NUM_THREADS nor ",
        summary.in_language("torch::set_num_threads()", "torch.set_num_threads()"), '.');
  }
  const double share = std::floor(cpus / static_cast<double>(ranks));
  if (share < 1)
    return "Run no more ranks than cores: lower torchrun's --nproc-per-node, or mp.spawn's nprocs.";
  return concat("Give each rank its share of the cores, with OMP_NUM_THREADS=", fixed(share, 0),
                " or torch.set_num_threads(", fixed(share, 0),
                "). Without either, each process of mp.spawn takes all cores.");
}

}  // namespace

MaybeFinding find_busy_cores(const Summary& summary, ShortOfCores& short_of_cores) {
  if (summary.lacks_ranks()) return {};  // Those would seem to be other processes.
  std::map<int, std::vector<int>> by_machine;
  for (const auto& [number, rank] : summary.ranks) by_machine[rank.machine].push_back(number);
  std::vector<int> held;
  int worst = 0;
  double longest = 0, others = 0;
  for (const auto& [machine, ranks] : by_machine) {
    for (const CoreGroup& group : group_by_cores(summary, summary.machines.at(machine), ranks)) {
      for (const int number : group.ranks) {
        const RankSummary& rank = summary.ranks.at(number);
        if (!is_crowded_by_others(group) || !waits_for_cores(rank)) continue;
        held.push_back(number);
        if (rank.step.without_core() <= longest) continue;
        longest = rank.step.without_core();
        worst = number;
        others = group.others;
      }
    }
  }
  if (held.empty()) return {};
  short_of_cores.insert(held.begin(), held.end());
  return Finding{
      "busy_cores",
      concat("Other processes keep ", format_ranks(held), " from ",
             held.size() > 1 ? "their" : "its", " cores"),
      concat("By the scheduler's figures, rank ", worst, " on ",
             as_name(summary.ranks.at(worst).host),
             " has a thread that is ready to run but has no core for ", as_percent(longest),
             " of the time. Processes that are not ranks use about ", as_percent(others),
             " of a core there. That also lengthens the times of communication and waiting."),
      "Look for those processes with top, and end them or move them to other cores. If they are "
      "the job's own, such as a data loader's workers, start fewer, or give the job more cores."};
}

MaybeFinding find_too_many_threads(const Summary& summary, ShortOfCores& short_of_cores) {
  std::map<int, double> threads;
  std::map<int, std::vector<int>> ranks;
  for (const auto& [number, rank] : summary.ranks) {
    if (rank.cores == 0) continue;
    threads[rank.machine] += std::max(rank.threads, 1);
    ranks[rank.machine].push_back(number);
  }
  MaybeFinding first;
  for (const auto& [machine, count] : threads) {
    const auto cpus =
        static_cast<double>(std::ranges::count(summary.machines.at(machine).used, true));
    if (count <= cpus) continue;
    double longest = 0;
    for (const int number : ranks[machine]) {
      if (!waits_for_cores(summary.ranks.at(number))) continue;
      short_of_cores.insert(number);
      longest = std::max(longest, summary.ranks.at(number).step.without_core());
    }
    if (first) continue;
    first = {"too_many_threads", "There are more compute threads than cores",
             concat("On ", as_name(summary.ranks.at(ranks[machine].front()).host), ", ",
                    counted(count, "thread"), " of ", format_ranks(ranks[machine]),
                    " take turns on ", counted(cpus, "hardware thread"), '.',
                    longest > 0 ? concat(" A thread waits for a core for up to ",
                                         as_percent(longest), " of the time.")
                                : ""),
             advise_on_threads(summary, cpus, ranks[machine].size())};
  }
  return first;
}

MaybeFinding find_core_waits(const Summary& summary, ShortOfCores& short_of_cores) {
  if (!short_of_cores.empty()) return {};
  const auto& [number, rank] = *std::ranges::max_element(
      summary.ranks, {}, [](const auto& each) { return each.second.step.without_core(); });
  if (rank.step.without_core() < kLargeShareWithoutCore) return {};
  short_of_cores.insert(number);
  return Finding{
      "core_waits", "Threads wait for a core",
      concat("By the scheduler's figures, rank ", number, " on ", as_name(rank.host),
             " has a thread that is ready to run but has no core for ",
             as_percent(rank.step.without_core()), " of the time, while the rank itself uses ",
             as_percent(rank.step.load(Sum::Running)),
             " of a core. The figures do not show that other processes are the cause."),
      "Look for busy threads in the rank, such as those of a data loader or a library's pool, and "
      "for a container's CPU quota. Run fewer threads, or give the rank more cores."};
}

MaybeFinding find_pinned(const Summary& summary) {
  if (summary.lacks_ranks()) return {};  // Their cores would seem to be idle.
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
  return Finding{
      "pinned", "A rank is pinned to one core while others stand idle",
      concat("Only one core is open to ", pinned.size() > 1 ? "each of " : "", format_ranks(pinned),
             ". On ", as_name(first.host), ", no rank may use ",
             counted(idle[first.machine], "hardware thread"), " that the launcher has."),
      summary.speaks_torch()
          ? "Remove the taskset, numactl or os.sched_setaffinity() that binds the ranks. If mpirun "
            "or srun starts them or their torchrun, give it --bind-to none or --cpus-per-task."
          : "Start the ranks through halayrun, which shares all cores out, or give mpirun "
            "--bind-to none."};
}

// Only a job whose gradients go through Halay is known to compute on CPUs.
MaybeFinding find_few_threads(const Summary& summary) {
  if (!summary.uses.process_group || !summary.has_gradients || summary.on_gpus() ||
      summary.lacks_ranks())
    return {};
  const Sums& step = summary.step;
  if (step.share(step[Sum::Forward] + step[Sum::Backward] + step[Sum::Update]) < 0.5) return {};
  std::map<int, std::vector<int>> by_machine;
  for (const auto& [number, rank] : summary.ranks) by_machine[rank.machine].push_back(number);
  for (const auto& [machine, ranks] : by_machine) {
    const RankSummary& first = summary.ranks.at(ranks.front());
    const auto is_alike = [&](int number) {
      const RankSummary& rank = summary.ranks.at(number);
      return rank.threads == first.threads && rank.cpus > 0;
    };
    if (first.threads == 0 || !std::ranges::all_of(ranks, is_alike)) continue;
    const auto cpus =
        static_cast<double>(std::ranges::count(summary.machines.at(machine).used, true));
    const double cores = cpus * first.cores / static_cast<double>(first.cpus);
    const double share = std::floor(cores / static_cast<double>(ranks.size()));
    // A data loader's workers, or other jobs, may be using the rest.
    if (share < 2 * first.threads || first.step.load(Sum::AllProcesses) > 0.75 * first.cores)
      continue;
    return Finding{"few_threads", "The ranks compute on too few threads, and cores stand idle",
                   concat("On ", as_name(first.host), ", ", ranks.size() > 1 ? "each of " : "",
                          format_ranks(ranks), " computes on ", counted(first.threads, "thread"),
                          ", and there are ", counted(cores, "core"), " to use."),
                   concat("Set OMP_NUM_THREADS=", fixed(share, 0),
                          ", or as many as a container's CPU quota allows. torchrun sets it to 1 "
                          "if it is unset and there are several ranks.")};
  }
  return {};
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
        summary.speaks_torch()
            ? R"(Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, and put the model and the data on that device, not on "cuda:0". Give torchrun one rank for each GPU, and see that CUDA_VISIBLE_DEVICES hides none.)"
            : concat(
                  "Put the model and the data on ",
                  summary.in_language("halay::device(), not on torch::kCUDA",
                                      R"(torch.device("cuda", hvd.local_rank()), not on "cuda")"),
                  ". Start one rank for each GPU, and see that CUDA_VISIBLE_DEVICES hides none.")};
  }
  return {};
}

}  // namespace halay::report
