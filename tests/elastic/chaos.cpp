// Faults come in bursts, so that some fall into the recovery from others. Each burst spares one
// member, since a job cannot outlive all holders of its state. In the second half of the run it is
// always the same one, whose memory must then stay flat.

#include "tests/elastic/chaos.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <thread>

#include "support/clock.h"
#include "support/text.h"
#include "tests/elastic/history.h"
#include "tests/elastic/live_workers.h"
#include "tests/elastic/usage.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

constexpr Duration kLongestHalt = 30s;

struct Footprint {
  Usage worker, halayrun;
  std::int64_t shared_kib = 0;  // Only test hosts have a /dev/shm to themselves.
};

// OpenMP keeps a page in /dev/shm for each process.
std::vector<pid_t> owners_of_openmp_pages() {
  const std::string prefix = "__KMP_REGISTERED_LIB_";
  std::vector<pid_t> owners;
  for (const auto& file : std::filesystem::directory_iterator("/dev/shm")) {
    const std::string name = file.path().filename();
    if (name.starts_with(prefix)) owners.push_back(std::stoi(name.substr(prefix.size())));
  }
  return owners;
}

void expect_flat(const char* who, const Usage& before, const Usage& after, int spare_kib = 1024) {
  std::cout << who << " held " << before << ",\n  and later " << after << ".\n";
  // The allocator keeps some of what it has had, and connections close at different moments.
  EXPECT_LE(after.memory_kib, before.memory_kib + spare_kib) << who;
  EXPECT_LE(after.descriptors, before.descriptors + 4) << who;
  EXPECT_LE(after.threads, before.threads + 1) << who;
  EXPECT_LE(after.mappings, before.mappings + 24) << who;
  EXPECT_LE(after.shared_files, before.shared_files) << who;
}

class Chaos {
 public:
  Chaos(const ChaosSite& site, const ChaosOptions& options)
      : site_(site), options_(options), random_(options.seed), job_(command(), {}, 24h) {}

  void run() {
    await_full_size();
    inflict(options_.faults / 10);
    await_full_size();
    const Usage early_halayrun = usage_of(find_halayrun());
    inflict(options_.faults / 2);
    await_full_size();
    elder_ = choose_spared();
    inflict(options_.faults * 6 / 10);
    const Footprint before = measure();
    const int first_round = elder().round;
    inflict(options_.faults);
    const Footprint after = measure();
    report(first_round);
    // Early on, the worker may not yet have used all the buffers that a round can need.
    expect_flat("The worker", before.worker, after.worker, first_round < 400 ? 8192 : 1024);
    expect_flat("halayrun", early_halayrun, after.halayrun);
    if (site_.set_cut) {
      std::cout << "/dev/shm held " << before.shared_kib << " KiB, and later " << after.shared_kib
                << " KiB.\n";
      EXPECT_LE(after.shared_kib, before.shared_kib);
    }

    folder_.write("end", "");
    await("the end of the job", [this] { return !is_running(job_.pid()); });
    EXPECT_EQ(job_.status(), 0) << recent_output();
    EXPECT_TRUE(has_trained_exactly(folder_.path()));
    EXPECT_TRUE(workers_.all().empty()) << "workers are left behind";
  }

 private:
  Words command() {
    list_hosts();
    const std::string& path = folder_.path();
    Words words{"-np", "3", "--min-np", "2", "--silence-timeout", concat(options_.silence_timeout)};
    words.insert(words.end(), {"--host-discovery-script", "cat " + path + "/hosts"});
    words.insert(words.end(), {"--blacklist-cooldown-range", "0.02,0.05", "--grace-period", "2"});
    if (options_.uses_torch) {
      words.emplace_back(HALAY_ELASTIC_TORCH_WORKER);
    } else {
      words.insert(words.end(), {HALAY_ELASTIC_WORKER, "--shared"});
    }
    words.insert(words.end(), {"--folder", path, "--until", path + "/end"});
    words.insert(words.end(), {"--weights", "4096", "--samples", "101"});
    words.insert(words.end(), {"--step-ms", "1", "--commit-every", "2"});
    return site_.halayrun(words);
  }

  void list_hosts() {
    std::string list;
    for (const std::string& host : site_.hosts)
      list += concat(host, ':', site_.slots - static_cast<int>(shrunk_.count(host)), '\n');
    std::filesystem::rename(folder_.write("next-hosts", list), folder_ / "hosts");
  }

  // On a test host, a shell stands above it.
  pid_t find_halayrun() const {
    std::vector<pid_t> pids = descendants_of(job_.pid());
    pids.insert(pids.begin(), job_.pid());
    for (const pid_t pid : pids) {
      if (process_file(pid, "comm") == "halayrun\n") return pid;
    }
    throw std::runtime_error("halayrun has ended:\n" + recent_output());
  }

  std::string recent_output() const {
    const std::string all = read_file(job_.folder() / "output");
    return all.substr(all.size() - std::min<std::size_t>(all.size(), 6000));
  }

  void await(const std::string& what, const std::function<bool()>& condition) {
    const Clock::time_point deadline = Clock::now() + kLongestHalt;
    for (bool is_over = false;; std::this_thread::sleep_for(4ms)) {
      workers_.update();
      if (condition()) return;
      if (is_over || Clock::now() > deadline) {
        throw std::runtime_error(concat("waited in vain for ", what, " after ", faults_,
                                        " faults. The last were:", burst_, '\n', recent_output()));
      }
      is_over = !is_running(job_.pid());
    }
  }

  int draw(int count) { return std::uniform_int_distribution(0, count - 1)(random_); }

  template <typename T>
  T pick(const std::vector<T>& choices) {
    return choices[draw(static_cast<int>(choices.size()))];
  }

  std::vector<LiveWorker> select(const std::function<bool(const LiveWorker&)>& wanted) const {
    std::vector<LiveWorker> found;
    for (const auto& [number, worker] : workers_.all()) {
      if (wanted(worker)) found.push_back(worker);
    }
    return found;
  }

  // Those of the newest round, once all of them commit. Otherwise none.
  std::vector<LiveWorker> members() const {
    int round = 0;
    for (const auto& [number, worker] : workers_.all()) round = std::max(round, worker.round);
    std::vector<LiveWorker> found = select([round](const LiveWorker& worker) {
      return worker.round == round && worker.commits >= 2 && !worker.has_failed;
    });
    if (found.empty() || std::ssize(found) != found.front().size) return {};
    return found;
  }

  void await_full_size() {
    shrunk_.clear();
    list_hosts();
    // halayrun may be acting on an older list, which it reads again each second.
    const Clock::time_point known = last_resize_ + 1500ms;
    await("all slots to be filled", [&] {
      return Clock::now() > known && members().size() == site_.hosts.size() * site_.slots;
    });
  }

  const LiveWorker& elder() const { return workers_.all().at(elder_.value_or(-1)); }

  Footprint measure() {
    await_full_size();
    if (site_.set_cut) {
      await("the removal of ended workers' pages from /dev/shm", [] {
        return std::ranges::all_of(owners_of_openmp_pages(),
                                   [](pid_t pid) { return is_running(pid); });
      });
    }
    Footprint footprint{usage_of(elder().pid), usage_of(find_halayrun())};
    struct statvfs shm{};
    if (statvfs("/dev/shm", &shm) == 0) {
      footprint.shared_kib =
          static_cast<std::int64_t>((shm.f_blocks - shm.f_bfree) * shm.f_frsize / 1024);
    }
    // How many processes are starting varies.
    footprint.shared_kib -= std::ssize(owners_of_openmp_pages()) * getpagesize() / 1024;
    return footprint;
  }

  // A short cut may yet cost a host its workers, and the last slot may be taken off the list.
  int choose_spared() {
    std::vector<LiveWorker> safe;
    await("three members", [&] {
      safe = members();
      if (safe.size() < 3) return false;
      std::erase_if(safe, [this](const LiveWorker& worker) {
        return worker.slot == site_.slots - 1 || Clock::now() < doubtful_until_[worker.host] ||
               worker.number != elder_.value_or(worker.number);
      });
      return !safe.empty();
    });
    return pick(safe).number;
  }

  void inflict(int total) {
    while (faults_ < total) {
      spared_ = workers_.all().at(choose_spared());
      burst_.clear();
      timed_ = {};
      const int count = std::min(pick<int>({1, 1, 2, 2, 3}), total - faults_);
      for (int i = 0; i < count; ++i) {
        std::this_thread::sleep_for(
            std::chrono::microseconds(draw(pick<int>({3'000, 30'000, 80'000}))));
        workers_.update();
        add_fault(/*is_first=*/i == 0);
      }
      if (count == 1 && !timed_.first.empty()) stop_clock();
      settle();
      if (options_.is_verbose) std::cout << faults_ << ':' << burst_ << '\n' << std::flush;
    }
  }

  void count_fault(const std::string& kind, const std::string& target) {
    ++faults_;
    ++kinds_[kind];
    burst_ += concat(' ', kind, " (", target, ')');
  }

  void add_fault(bool is_first) {
    const std::vector<LiveWorker> victims = select([this](const LiveWorker& worker) {
      return worker.number != spared_.number && !doomed_.contains(worker.number) &&
             !armed_.contains(worker.number);
    });
    if (victims.empty()) return;
    const LiveWorker victim = pick(victims);
    const int choice = draw(100);
    if (choice < 25) {
      signal(victim, victim.pid, SIGKILL, "kill");
    } else if (choice < 32) {
      signal(victim, victim.pid, SIGSTOP, "stop");
    } else if (choice < 42) {
      signal(victim, victim.pid, SIGTERM, "SIGTERM");
    } else if (choice < 47) {
      signal(victim, status_of(victim.pid).parent, SIGKILL, "kill of a supervisor");
    } else if (choice < 53) {
      resize(pick(site_.hosts));
    } else if (choice < 65 && site_.set_cut && cut_host_ == 0) {
      cut(spared_.host > 1 ? 5 - spared_.host : pick<int>({2, 3}));
    } else {
      arm(victim, is_first);
    }
  }

  bool is_member(const LiveWorker& worker) const { return worker.round == spared_.round; }

  void start_clock(const std::string& kind) { timed_ = {kind, Clock::now()}; }

  void stop_clock() {
    await("the next round", [this] {
      const LiveWorker& now = spared();
      return now.round > spared_.round && now.commits > 0;
    });
    halts_[timed_.first].push_back(Clock::now() - timed_.second);
  }

  const LiveWorker& spared() const {
    const auto found = workers_.all().find(spared_.number);
    if (found != workers_.all().end()) return found->second;
    throw std::runtime_error("a worker was lost without a fault:\n" + recent_output());
  }

  void signal(const LiveWorker& victim, pid_t pid, int number, const std::string& kind) {
    // The supervisor may have ended since, and left its worker to another parent.
    const bool is_ours = pid == victim.pid || process_file(pid, "comm") == "halayrun\n";
    if (!is_ours || kill(pid, number) != 0) return;
    doomed_.insert(victim.number);
    if (is_member(victim)) start_clock(kind);
    count_fault(kind, concat("worker ", victim.number));
  }

  void resize(const std::string& host) {
    const bool grows = shrunk_.erase(host) > 0;
    if (!grows) shrunk_.insert(host);
    list_hosts();
    last_resize_ = Clock::now();
    count_fault(grows ? "slot added" : "slot removed", host);
  }

  void cut(int host) {
    site_.set_cut(host, true);
    if (draw(4) > 0) {
      cut_host_ = host;
      const auto is_hit = [&](const LiveWorker& each) {
        return each.host == host && is_member(each);
      };
      if (!select(is_hit).empty()) start_clock("cut");
      count_fault("cut", concat("host ", host));
      return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(draw(400)));
    heal(host);
    count_fault("short cut", concat("host ", host));
  }

  void heal(int host) {
    site_.set_cut(host, false);
    const std::chrono::duration<double> timeout(options_.silence_timeout);
    doubtful_until_[host] = Clock::now() + std::chrono::ceil<Duration>(4 * timeout + 2s);
  }

  // halayrun ends a job whose own errors come in a row, so a burst has only one of those.
  void arm(const LiveWorker& victim, bool is_first) {
    const auto point = pick<std::string>({"sync", "sync", "recovery", "step", "vote", "save"});
    Words actions{"kill", "kill", "kill", "kill", "term", "stop"};
    if (is_first) actions.insert(actions.end(), {"abort", "abort", "exit"});
    const std::string action = pick(actions);
    std::filesystem::rename(folder_.write("next-fault", concat(point, ' ', action)),
                            folder_ / concat("fault-", victim.number));
    armed_[victim.number] = concat(action, " in ", point);
  }

  void await_commits() {
    const LiveWorker before = spared();
    await("further commits", [&] {
      return spared().commits >= (spared().round == before.round ? before.commits : 0) + 3;
    });
  }

  void await_doomed() {
    await("the end of the victims", [this] {
      return std::ranges::none_of(doomed_, [this](int n) { return workers_.all().contains(n); });
    });
    doomed_.clear();
  }

  void settle() {
    // halayrun cannot end a worker that it cannot reach.
    if (cut_host_ != 0) {
      await("a round without the host", [this] {
        const std::vector<LiveWorker> all = members();
        return !all.empty() && std::ranges::count(all, cut_host_, &LiveWorker::host) == 0;
      });
      heal(std::exchange(cut_host_, 0));
    }
    await_doomed();
    await_commits();

    // Whoever removes the file has decided whether the fault happens.
    for (const auto& [number, kind] : std::exchange(armed_, {})) {
      if (std::filesystem::remove(folder_ / concat("fault-", number))) continue;
      if (!kind.starts_with("abort")) doomed_.insert(number);
      count_fault(kind, concat("worker ", number));
    }
    await_doomed();
    await_commits();
  }

  void report(int first_round) {
    std::cout << faults_ << " faults with seed " << options_.seed << ", in " << elder().round
              << " rounds:\n";
    for (const auto& [kind, count] : kinds_) std::cout << "  " << count << ' ' << kind << '\n';
    for (auto& [kind, halts] : halts_) {
      std::ranges::sort(halts);
      std::cout << "From a lone " << kind << " to the next round's first commit: a median of "
                << halts[halts.size() / 2] / 1ms << " ms, and at most " << halts.back() / 1ms
                << " ms, in " << halts.size() << " cases.\n";
    }
    std::cout << "The worker was measured in rounds " << first_round << " and " << elder().round
              << ".\n";
  }

  const ChaosSite& site_;
  const ChaosOptions& options_;
  std::mt19937 random_;
  const Scratch folder_;
  std::set<std::string> shrunk_;  // The hosts whose last slot is off the list.
  Job job_;
  LiveWorkers workers_{folder_.path()};

  std::optional<int> elder_;
  Clock::time_point last_resize_;
  std::map<int, Clock::time_point> doubtful_until_;  // By host.

  // Of the current burst.
  LiveWorker spared_;
  std::set<int> doomed_;
  std::map<int, std::string> armed_;
  int cut_host_ = 0;
  std::string burst_;
  std::pair<std::string, Clock::time_point> timed_;  // Its last fault that hit a member.

  int faults_ = 0;
  std::map<std::string, int> kinds_;
  std::map<std::string, std::vector<Duration>> halts_;
};

}  // namespace

void run_chaos(const ChaosSite& site, const ChaosOptions& options) {
  Chaos(site, options).run();
}

}  // namespace halay::test
