#include "launcher/spawn/launch.h"

#include <halay/error.h>
#include <halay/settings.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

#include "launcher/base/environment.h"
#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/hosts/network.h"
#include "launcher/hosts/ssh.h"
#include "launcher/output/async_writer.h"
#include "launcher/output/console.h"
#include "launcher/output/rank_files.h"
#include "launcher/spawn/mpirun.h"
#include "launcher/spawn/plan.h"
#include "launcher/supervise/abort_delay.h"
#include "launcher/supervise/lost_host.h"
#include "launcher/supervise/monitor.h"
#include "launcher/supervise/supervisor_config.h"
#include "runtime/core/launch_environment.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 100ms;
constexpr std::size_t kBacklogBytes = std::size_t{32} << 10;

// A bad setting gets one message here, rather than one from each rank.
Monitor::Limits read_limits(const Options& options, const Plan& plan) {
  Settings settings;
  try {
    settings = Settings::from_environment();
  } catch (const Error& error) {
    throw Failure(kUsage, error.reason());
  }
  const Duration lost_host = lost_host_limit();
  if (settings.stall_check_disable) return {.start = options.start_timeout};
  const auto for_init = [&](std::chrono::duration<double> time) {
    return time > 0s ? std::max(std::chrono::ceil<Duration>(time), options.start_timeout) : 0s;
  };
  return {options.start_timeout, plan.method == Plan::Method::Local ? 0s : lost_host,
          for_init(settings.stall_check_time), for_init(settings.stall_shutdown_time)};
}

void configure_supervisors(const Options& options, const MpiInstallation& mpi, const Plan& plan,
                           const Monitor::Limits& limits) {
  const bool has_other_hosts = plan.method != Plan::Method::Local;
  SupervisorConfig config{.version = HALAY_VERSION,
                          .folder = plan.folder,
                          .network = {},
                          .has_other_hosts = has_other_hosts,
                          .delays_aborts = has_other_hosts && mpi.major_version >= 5,
                          .heartbeat = heartbeat_interval(limits.lost_host),
                          .restored = {}};
  if (plan.method == Plan::Method::Ssh) {
    config.network = probe_hosts(plan.hosts, plan.ssh, options.interfaces, options.start_timeout);
  } else if (plan.hosts.size() > 1) {
    config.network = options.interfaces;
  }
  if (options.verbose && !config.network.empty())
    tell_user("the hosts talk on " + join(config.network, ", "));
  for (const char* name : {"PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"}) {
    const char* value = std::getenv(name);
    config.restored.push_back(name + (value != nullptr ? std::string("=") + value : ""));
  }
  setenv(SupervisorConfig::kVariable, config.write().c_str(), 1);
  setenv(kTerminalVariable, isatty(STDOUT_FILENO) != 0 ? "1" : "0", 1);
  // These are part of the plan's ssh, and mpirun would add them to the agent's words again.
  for (const char* name : {"OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args",
                           "OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent"}) {
    if (plan.method == Plan::Method::Ssh) unsetenv(name);
  }
}

bool streams_are_one_file() {
  struct stat out{}, err{};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

void follow_job(const Plan& plan, Monitor monitor) {
  RankFiles files(plan.output.folder, static_cast<int>(plan.host_of_rank.size()));
  Mpirun mpirun(plan.mpirun);
  AsyncWriter writer;
  Console console(plan.output, streams_are_one_file(),
                  [&](Stream stream, std::string_view bytes) { writer.write(stream, bytes); });
  const auto show_messages = [&] {
    if (const std::string lines = monitor.take_messages(); !lines.empty()) console.interject(lines);
  };
  // For mpirun to end a failed job. Between hosts, it hears of the failure only after a delay.
  const Duration grace_period = plan.method == Plan::Method::Local ? 5s : 5s + kAbortDelay;
  FrameReader reader;
  Duration now{0}, last_tick{0}, last_healthy{0};
  for (Clock::time_point before = Clock::now();;) {
    const bool has_ended = mpirun.poll().has_value();
    const std::string bytes = mpirun.read(has_ended ? 0s : kTick);
    // `now` skips the times when reports cannot arrive: while this process is stopped, and while
    // they queue behind a backlog of output.
    const Clock::time_point after = Clock::now();
    const Duration passed = std::min<Duration>(after - std::exchange(before, after), 5 * kTick);
    if (bytes.size() < kBacklogBytes) now += passed;
    for (const Chunk& chunk : reader.take(bytes)) {
      monitor.take(chunk, now);
      show_messages();
      if (chunk.rank == Chunk::kMpirun || chunk.stream == Stream::Reports) continue;
      console.take(chunk, now);
      if (const auto warning = files.take(chunk)) console.interject("halayrun: " + *warning + '\n');
    }
    if (has_ended && bytes.empty()) break;
    if (plan.method != Plan::Method::Local && monitor.has_all_output())
      mpirun.release_supervisors();
    if (now - last_tick < kTick) continue;
    last_tick = now;
    console.tick(now);
    monitor.tick(now);
    show_messages();
    if (!monitor.has_failed()) last_healthy = now;
    if (monitor.has_given_up() || now - last_healthy > grace_period) mpirun.end();
  }
  // An interrupted job has failed, even if mpirun exits with 0.
  const std::optional<Failure> failure = Mpirun::is_interrupted()
                                             ? monitor.finish(EXIT_FAILURE)
                                             : monitor.finish(*mpirun.poll(), mpirun.was_killed());
  console.finish();
  show_messages();
  if (failure) console.interject("");
  const std::string problem = writer.close();
  if (Mpirun::is_interrupted()) Mpirun::die();
  if (!problem.empty()) tell_user("some of the output could not be written: " + problem);
  if (failure) throw Failure(*failure);
  if (!problem.empty()) throw Failure(EXIT_FAILURE, "the job itself has succeeded.");
}

}  // namespace

void launch_job(const Options& options) {
  if (const auto job = detect_job(); job && job->size > 1)
    throw Failure(kUsage,
                  "this is already one of the ranks that mpirun or srun started; leave out -np");
  const MpiInstallation mpi = find_mpi();
  const Plan plan = make_plan(options, mpi);
  for (const Variables* variables : {&plan.settings, &plan.variables}) {
    for (const auto& [name, value] : *variables) setenv(name.c_str(), value.c_str(), 1);
  }
  const Monitor::Limits limits = read_limits(options, plan);
  if (options.dry_run) {
    std::cout << describe(plan);
    return;
  }
  if (std::ranges::any_of(plan.hosts, is_this_host, &Host::name) &&
      plan.folder == std::filesystem::current_path())
    find_program(options.command.front());
  configure_supervisors(options, mpi, plan, limits);
  if (options.verbose) tell_user(describe_command(plan));
  follow_job(plan, Monitor(plan.host_of_rank, limits, options.verbose, plan.moves_ranks));
}

}  // namespace halay::launcher
