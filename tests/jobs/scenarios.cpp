// The programs that the job tests start.

#include <fcntl.h>
#include <halay/runtime.h>
#include <malloc.h>
#include <mpi.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <ctime>
#include <fstream>
#include <thread>

#include "tests/jobs/sum.h"

namespace {

using namespace std::chrono_literals;
using halay::concat;
using halay::rank;
using std::this_thread::sleep_for;
using namespace halay::test;

double cpu_seconds() {
  return static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

void hello(const Arguments& /*arguments*/) {
  halay::init();
  int mpi_started = 0;
  MPI_Initialized(&mpi_started);
  say("rank ", rank(), " of ", halay::size(), " on ", halay::runtime().cpu_backend(),
      mpi_started != 0 ? " with MPI" : " without MPI", " sum ", Total().get());
}

// Rank 2 uses another name, or the same one late.
void stall(const Arguments& arguments) {
  halay::init();
  Total("a/w").get();
  const bool late = arguments.at(0) == "late";
  if (rank() == 2 && late) sleep_for(1500ms);
  say_sum(rank() == 2 && !late ? "b/w" : "a/w");
  attempt("the next op", [] { Total("next").get(); });
}

// Rank 0 sends early, and nobody waits until the stall limits have passed.
void speculate(const Arguments& /*arguments*/) {
  halay::init();
  float value = 1;
  if (rank() != 0) sleep_for(1500ms);
  halay::Work work = halay::runtime().submit({.name = "early",
                                              .signature = {.op = halay::Sum},
                                              .input = &value,
                                              .output = &value,
                                              .speculative = true});
  if (rank() == 0) sleep_for(1500ms);
  work.wait();
  say("sum ", value);
  attempt("waiting", [] {
    if (rank() == 0)
      halay::runtime().run({.name = "alone", .signature = {.shape = {0}}, .speculative = true});
  });
  sleep_for(rank() == 0 ? 0s : 2s);
}

// One rank is stopped, before an op or in the middle of its data.
void stop(const Arguments& arguments) {
  halay::init();
  const bool victim = rank() == std::stoi(arguments.at(0));
  halay::barrier();
  if (victim && arguments.at(1) == "before") static_cast<void>(raise(SIGSTOP));
  Total big("w", 20'000'000);
  const volatile float& first = big.values->front();
  while (victim && first == static_cast<float>(rank() + 1)) big.work.poll();
  if (victim) static_cast<void>(raise(SIGSTOP));
  big.get();
}

void early_exit(const Arguments& /*arguments*/) {
  halay::init();
  for (int step = 0; step < 4; ++step) Total("step").get();
  if (rank() != 1) say_sum("step");
}

// Rank 1 exits with an op pending, and rank 0 is busy for longer than the stall limits.
void slow_exit(const Arguments& /*arguments*/) {
  halay::init();
  if (rank() == 1) {
    const Total dropped("last");
    return;
  }
  sleep_for(100ms);
  say_sum("last");
  if (rank() != 0) return;
  sleep_for(2500ms);
  say("checkpoint saved");
}

void crash(const Arguments& arguments) {
  halay::init();
  Total("before").get();
  sleep_for(300ms);  // The timeline is written ten times a second.
  say("pid ", getpid());
  halay::barrier();
  if (rank() == 1) {
    if (arguments.at(0) == "exit") std::exit(3);
    if (arguments.at(0) == "uncaught") {
      std::cout << "not flushed yet";
      halay::barrier({std::string(5000, 'x')});
    }
    if (arguments.at(0) == "throw") throw std::logic_error("a bug in the application");
    if (arguments.at(0) == "abort") MPI_Abort(MPI_COMM_WORLD, 5);
    if (arguments.at(0) == "vanish") _exit(0);
    if (arguments.at(0) == "kill") static_cast<void>(raise(SIGKILL));
  }
  if (rank() == 0) say("all ranks are up");
  sleep_for(120s);
}

// A failing exit: with a destructor that waits for a thread, from a signal handler, or both.
void awkward_exit(const Arguments& arguments) {
  static std::jthread worker;
  halay::init();
  if (rank() == 0) sleep_for(120s);
  std::cout << "still in a buffer";
  if (arguments.at(0) == "thread") {
    worker = std::jthread([] { halay::barrier(); });
    sleep_for(100ms);
    std::exit(3);
  }
  if (arguments.at(0) == "both") worker = std::jthread([] { sleep_for(120s); });
  // NOLINTNEXTLINE(bugprone-signal-handler): not safe, but applications do it.
  static_cast<void>(std::signal(SIGALRM, [](int) { std::exit(3); }));
  alarm(1);
  halay::barrier();
}

// After a timeout, rank 0 comes to its shutdown late: it saves its work, or was stuck all along.
void late_after_failure(const Arguments& arguments) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  halay::init();
  if (rank() != 0 || arguments.at(0) == "saving") say_sum(concat("only", rank()));
  if (rank() == 0) sleep_for(12s);
  halay::shutdown();
  MPI_Finalize();
  say("ended");
}

// Each rank is a host. The last one stops, and the others catch their error and finalize MPI.
void lose_host(const Arguments& /*arguments*/) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  setenv("HALAY_HOST_ID", std::getenv("HALAYRUN_RANK"), 1);
  halay::init();
  halay::barrier();
  if (rank() == halay::size() - 1) static_cast<void>(raise(SIGSTOP));
  say_sum();
  std::cout << "still in a buffer";
  MPI_Finalize();
}

void own_mpi(const Arguments& arguments) {
  int level = 0;
  MPI_Init_thread(nullptr, nullptr,
                  arguments.at(0) == "single" ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
  attempt("three runs", [&] {
    for (int run = 0; run < 3; ++run) {
      halay::init();
      say("run ", run, " sum ", Total().get());
      if (run < 2 || arguments.at(0) == "explicit") halay::shutdown();
    }
  });
  int ranks = 1;
  MPI_Allreduce(MPI_IN_PLACE, &ranks, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  say("MPI counts ", ranks);
  MPI_Finalize();
  attempt("a late op", [] { halay::barrier(); });
  attempt("a late init", [] { halay::init(); });
}

void restart(const Arguments& /*arguments*/) {
  attempt("an early op", [] { halay::barrier(); });
  halay::init();
  Total outlives("old");
  halay::shutdown();
  halay::init();
  say("old ", outlives.get(), " new ", Total("old").get());
}

int count_lines_with(const char* path, std::string_view text) {
  std::ifstream file(path);
  int count = 0;
  for (std::string line; std::getline(file, line);)
    count += line.find(text) != std::string::npos ? 1 : 0;
  return count;
}

// Halay's segments have no names. With "fail", each run ends in a timeout.
void restart_often(const Arguments& arguments) {
  const auto segments = [] { return count_lines_with("/proc/self/maps", "/dev/shm/#"); };
  for (int run = 0; run < 3; ++run) {
    halay::init();
    say("running with ", segments(), " segments, sum ", Total().get());
    if (arguments.at(0) == "fail") {
      say_sum(concat("only", rank()));
      say("failed with ", segments(), " segments");
    }
    halay::shutdown();
    say("shut down with ", segments(), " segments");
  }
}

void fork_children(const Arguments& /*arguments*/) {
  halay::init();
  if (rank() == 1) sleep_for(300ms);
  Total pending("pending");
  for (const bool calls : {false, true}) {
    if (fork() == 0) {
      if (calls) attempt(concat("child of rank ", rank()), [] { halay::barrier(); });
      std::exit(0);
    }
    int status = -1;
    wait(&status);
    say("child status ", status);
  }
  say("parent sum ", pending.get());
}

void idle(const Arguments& /*arguments*/) {
  halay::init();
  Total().get();
  const auto say_load = [](const char* phase, const auto& action) {
    const double before = cpu_seconds();
    action();
    say(phase, " percent ", (cpu_seconds() - before) / 2 * 100);
  };
  say_load("idle", [] { sleep_for(2s); });
  say_load("waiting", [] {
    if (rank() == 1) sleep_for(2s);
    Total().get();
  });
}

bool shared_memory_is_full = false;

void no_shared_memory(const Arguments& /*arguments*/) {
  shared_memory_is_full = std::getenv("HALAYRUN_RANK") == std::string("1");
  hello({});
}

void rank_setting(const Arguments& arguments) {
  if (std::getenv("HALAYRUN_RANK") == std::string("1")) {
    setenv(arguments.at(0).c_str(), arguments.at(1).c_str(), 1);
  }
  attempt("init", [] { halay::init(); });
}

void drop_handles(const Arguments& /*arguments*/) {
  halay::init();
  const auto heap_after = [](int ops) {
    for (int i = 0; i < ops; ++i) {
      const Total dropped("", i % 2 == 0 ? 1 : rank() + 1);  // Every other one fails.
      if (i % 100 == 99) Total().get();
    }
    return static_cast<double>(mallinfo2().uordblks + mallinfo2().hblkhd);
  };
  const double before = heap_after(5'000);
  say("bytes for each op ", (heap_after(100'000) - before) / 100'000);
}

void allocation_fails(const Arguments& /*arguments*/) {
  halay::init();
  const float value = 1;
  static std::array<float, 16> room;
  attempt(concat("rank ", rank()), [&] {
    halay::runtime().run({.name = "rows",
                          .signature = {.collective = halay::Collective::Allgather, .shape = {1}},
                          .input = &value,
                          .allocate = [fail = rank() == 1](std::size_t) -> void* {
                            if (fail) throw std::bad_alloc();
                            return room.data();
                          }});
    halay::barrier();  // The others may have got all of the small op's data.
  });
}

// A bug on purpose, which a sanitizer must find inside the runtime.
void free_in_flight(const Arguments& /*arguments*/) {
  halay::init();
  if (rank() == 1) sleep_for(300ms);
  Total sum("w", 1000);
  if (rank() == 0) std::vector<float>().swap(*sum.values);
  sleep_for(1s);
}

}  // namespace

// Takes the place of the C library's, for a full /dev/shm on one rank without the need for root.
extern "C" int posix_fallocate(int fd, off_t offset, off_t len) {
  if (shared_memory_is_full) return ENOSPC;
  return fallocate(fd, 0, offset, len) == 0 ? 0 : errno;
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): some scenarios mean to.
  Scenarios scenarios{
      {"hello", hello},
      {"stall", stall},
      {"speculate", speculate},
      {"stop", stop},
      {"early-exit", early_exit},
      {"slow-exit", slow_exit},
      {"crash", crash},
      {"awkward-exit", awkward_exit},
      {"late-after-failure", late_after_failure},
      {"lose-host", lose_host},
      {"own-mpi", own_mpi},
      {"restart", restart},
      {"restart-often", restart_often},
      {"fork", fork_children},
      {"idle", idle},
      {"no-shared-memory", no_shared_memory},
      {"rank-setting", rank_setting},
      {"drop-handles", drop_handles},
      {"allocation-fails", allocation_fails},
      {"free-in-flight", free_in_flight},
  };
  scenarios.merge(ending_scenarios());
  scenarios.merge(membership_scenarios());
  scenarios.merge(store_scenarios());
  scenarios.merge(timeline_scenarios());
  run_scenario(scenarios, argc, argv);
}
