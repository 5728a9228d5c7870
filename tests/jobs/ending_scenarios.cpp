// Scenarios in which ranks have something to save, or wait outside the engine.

#include <fcntl.h>
#include <halay/hooks.h>
#include <mpi.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "runtime/transport/mpi/job.h"
#include "tests/jobs/sum.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

int world_rank() {
  return launched_rank().value_or(0);
}

void start_own_mpi() {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
}

// Rank 0 takes longer than mpirun would give it, and longer than the others.
void save_checkpoint(int who) {
  std::this_thread::sleep_for(who == 0 ? 1500ms : 10ms);
  say("rank ", who, " has saved");
}

float any_rank_has(float flag) {
  runtime().run({.signature = {.op = Max}, .input = &flag, .output = &flag});
  return flag;
}

// Rank 1 fails with an op in flight, and the others save. With "own-mpi" they do so after
// their own MPI_Finalize.
void outlive(const Arguments& arguments) {
  const std::string& how = arguments.at(0);
  const bool owns_mpi = arguments.size() > 1;
  if (owns_mpi) start_own_mpi();
  if (how == "lose-host") setenv("HALAY_HOST_ID", std::to_string(world_rank()).c_str(), 1);
  init();
  const int own = rank();
  attempt(concat("rank ", own), [&] {
    for (int step = 0;; ++step) {
      Total sum("w", how == "kill-in-small-op" ? 1 : 300'000);
      if (own == 1 && step == 5) {
        sum.work.poll();
        if (how == "exit") std::exit(3);
        static_cast<void>(raise(how.starts_with("kill") ? SIGKILL : SIGSTOP));
      }
      sum.get();
    }
  });
  if (owns_mpi) MPI_Finalize();
  save_checkpoint(own);
}

// Rank 0 sends several messages in a row to a rank whose death MPI has not noticed yet.
void send_to_the_dead(const Arguments& /*arguments*/) {
  mpi::prepare({});
  const auto job = mpi::connect({}, [] {}, [](const std::string&) {});
  if (world_rank() == 1) {
    std::this_thread::sleep_for(200ms);
    static_cast<void>(raise(SIGKILL));
  }
  std::this_thread::sleep_for(700ms);
  static std::array<std::byte, 8> message;
  attempt("the sender", [&] {
    for (int i = 0; i < 8; ++i) job.value().transport->send(1, 0, message);
    Transfer answer = job.value().transport->receive(1, 0, message);
    for (int i = 0; i < 100 && !job.value().transport->test(answer); ++i)
      std::this_thread::sleep_for(1ms);
  });
  say("MPI has returned");
  std::_Exit(0);
}

volatile std::sig_atomic_t got_signal = 0;

// Trains until the signal that it is given the number of has reached any rank.
void preempt(const Arguments& arguments) {
  static_cast<void>(
      std::signal(std::stoi(arguments.at(0)), [](int) { got_signal = got_signal + 1; }));
  init();
  barrier();
  if (rank() == 0) say("all ranks are up");
  while (any_rank_has(static_cast<float>(got_signal)) == 0) std::this_thread::sleep_for(10ms);
  save_checkpoint(rank());
  say_sum();
  if (got_signal > 1) say("the signal came twice");
}

// Trains until the file that it is given exists.
void train(const Arguments& arguments) {
  init();
  barrier();
  if (rank() == 0) say("all ranks are up");
  while (any_rank_has(std::filesystem::exists(arguments.at(0)) ? 1 : 0) == 0)
    std::this_thread::sleep_for(10ms);
  say_sum();
}

// After the shutdown, the last rank stops or works on.
void linger(const Arguments& arguments) {
  const bool owns_mpi = arguments.size() > 1;
  if (owns_mpi) start_own_mpi();
  init();
  const bool is_last = rank() == size() - 1;
  shutdown();
  if (is_last && arguments.at(0) == "stop") static_cast<void>(raise(SIGSTOP));
  if (is_last) std::this_thread::sleep_for(5s);
  if (owns_mpi) MPI_Finalize();
  say(is_last ? "the last rank has saved" : "another rank is through");
}

void list_differently(const Arguments& /*arguments*/) {
  const int own = world_rank();
  attempt(concat("rank ", own),
          [&] { init_among({.ranks = own == 0 ? std::vector{0, 1} : std::vector{0, 1, 2}}); });
  if (own == 2) std::exit(1);
  std::this_thread::sleep_for(60s);
}

// Rank 0 comes only after the others' first call has timed out.
void retry_init(const Arguments& arguments) {
  if (world_rank() == 0) {
    while (!std::filesystem::exists(arguments.at(0))) std::this_thread::sleep_for(10ms);
  }
  while (!is_initialized()) {
    attempt("init", [] { init(); });
    close(creat(arguments.at(0).c_str(), 0600));
  }
  say_sum();
}

// Rank 0 raises its limit after a timeout, to the value that the others come with.
void raise_limit(const Arguments& /*arguments*/) {
  if (world_rank() == 0) attempt("init", [] { init(); });
  setenv("HALAY_STALL_SHUTDOWN_TIME_SECONDS", "50", 1);
  if (world_rank() == 0) close(creat("raised", 0600));
  while (!std::filesystem::exists("raised")) std::this_thread::sleep_for(10ms);
  if (world_rank() != 0) std::this_thread::sleep_for(2s);
  init();
  say_sum();
}

// Rank 0 gives up on a start that the others never come to, ends its own MPI, and saves.
void finalize_after_timeout(const Arguments& arguments) {
  const std::string& start = arguments.at(0);
  start_own_mpi();
  if (start == "second") {
    init();
    shutdown();
  }
  if (world_rank() != 0) std::this_thread::sleep_for(100s);
  const Members members{.ranks = start == "list" ? std::vector{0, 1} : std::vector<int>()};
  attempt("init", [&] { init_among(members); });
  MPI_Finalize();
  attempt("the next init", [&] { init_among(members); });
  const std::clock_t before = std::clock();
  save_checkpoint(0);
  if (std::clock() - before > CLOCKS_PER_SEC / 5) say("a thread still runs in MPI");
}

// Rank 0 runs this program again: as a child, without the variable that the rank has set, and as an
// orphan.
void start_children(const Arguments& /*arguments*/) {
  init();
  const std::string self = std::filesystem::read_symlink("/proc/self/exe");
  const std::string script = concat("'", self, "' hello; env -u HALAY_RANK_PROCESS '", self,
                                    "' hello; ((sleep 0.2; '", self, "' hello) &) | cat");
  // NOLINTNEXTLINE(bugprone-command-processor)
  if (rank() == 0) say("children gave ", std::system(script.c_str()));
  say_sum("after");
}

// Something takes all that is left of /dev/shm, so a new process set has to use MPI.
void fill_shared_memory(const Arguments& /*arguments*/) {
  init();
  barrier();
  if (rank() == 0) {
    std::ofstream file("/dev/shm/full");
    for (const std::string block(4096, 'x'); file << block;) {
    }
  }
  const ProcessSet set = add_process_set({0, 2});
  if (set.included()) say("the set's sum ", Total("large", 3'000'000, set).get());
  for (int i = 0; i < 2000; ++i) Total(concat("traced ", i)).get();
}

// Writes the first file once MPI is in use, and goes on when the second exists.
void meet_another_job(const Arguments& arguments) {
  init();
  say_sum("before");
  if (rank() == 0) {
    std::istringstream mappings(process_file(getpid(), "maps"));
    for (std::filesystem::path file; mappings >> file;) {
      if (file.filename().string().find("_segment.") != std::string::npos)
        say("segment ", file.filename().string());
    }
    std::ofstream(arguments.at(0)).put('x');
  }
  while (!std::filesystem::exists(arguments.at(1))) std::this_thread::sleep_for(10ms);
  float total = 0;
  for (int i = 0; i < 100; ++i) total += Total(concat("after ", i), 10'000).get();
  say("total ", total);
}

void lack_descriptors(const Arguments& /*arguments*/) {
  const rlimit few{10, 10};
  if (world_rank() == 1) setrlimit(RLIMIT_NOFILE, &few);
  init();
}

// Rank 0's waits are interrupted while the others have not come yet.
void interrupt_changes(const Arguments& /*arguments*/) {
  init();
  const auto interrupted = [](const auto& change) {
    if (rank() == 0) {
      set_interruption_check([] { throw Error(ErrorCode::Aborted, "Ctrl-C"); });
      attempt("the change", change);
      set_interruption_check(nullptr);
    }
    barrier();
  };
  const auto add = [] { return add_process_set({0, 2}); };
  interrupted(add);
  const ProcessSet set = add();
  if (set.included()) say("set ", set.id(), " sum ", Total("in", 1, set).get());
  interrupted([&] { remove_process_set(set); });
  if (rank() != 0) remove_process_set(set);  // Rank 0 does not try again.
  say("removed has id ", set.id(), ", next has id ", add().id());
  say_sum();
}

}  // namespace

Scenarios ending_scenarios() {
  return {{"outlive", outlive},
          {"send-to-the-dead", send_to_the_dead},
          {"preempt", preempt},
          {"train", train},
          {"linger", linger},
          {"list-differently", list_differently},
          {"retry-init", retry_init},
          {"raise-limit", raise_limit},
          {"finalize-after-timeout", finalize_after_timeout},
          {"start-children", start_children},
          {"fill-shared-memory", fill_shared_memory},
          {"meet-another-job", meet_another_job},
          {"lack-descriptors", lack_descriptors},
          {"interrupt-changes", interrupt_changes}};
}

}  // namespace halay::test
