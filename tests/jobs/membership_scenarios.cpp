// The scenarios about who takes part: joins, process sets, parts of a job, and ranks that fail.

#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <csignal>
#include <thread>

#include "runtime/core/launch_environment.h"
#include "runtime/transport/channel.h"
#include "support/cores.h"
#include "tests/jobs/sum.h"

namespace {
std::atomic<bool> sends_of_sets_fail = false;
}

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int MPI_Isend(const void* buf, int count, MPI_Datatype datatype, int dest, int tag,
                         MPI_Comm comm, MPI_Request* request) {
  // The global set has the first range of tags.
  const bool is_of_a_set = tag >= static_cast<int>(halay::Traffic::kCount) * halay::Channel::kTags;
  if (sends_of_sets_fail && is_of_a_set) return MPI_ERR_NO_MEM;
  return PMPI_Isend(buf, count, datatype, dest, tag, comm, request);
}

namespace halay::test {
namespace {

using namespace std::chrono_literals;

// Rank 0 waits in a join for longer than an op may. Then rank 2 is late for an op of rank 1.
void slow_join(const Arguments& /*arguments*/) {
  init();
  if (rank() != 0) {
    std::this_thread::sleep_for(rank() == 1 ? 3500ms : 4700ms);
    say_sum("late");
  }
  say("last ", join() > 0);
}

void join_and_leave(const Arguments& /*arguments*/) {
  init();
  const ProcessSet rest = add_process_set({0, 2});
  if (rank() == 1) return;
  attempt("join", [] { join(); });
  say("the rest's sum ", Total("w", 1, rest).get());
  attempt("a change", [&] { remove_process_set(rest); });
}

void submit_during_join(const Arguments& /*arguments*/) {
  init();
  std::thread joiner([] { rank() == 0 ? join() : 0; });
  if (rank() == 1) {
    // It learns of the join from an op that goes through without rank 0.
    runtime().run({.name = "look", .signature = {.collective = Collective::Barrier}});
  }
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 0) attempt("the other thread", [] { barrier(); });
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank() == 1) join();
  joiner.join();
  say_sum();
}

void stall_in_set(const Arguments& /*arguments*/) {
  init();
  const ProcessSet set = add_process_set({1, 2});
  if (rank() == 2) std::this_thread::sleep_for(1500ms);
  if (set.included()) say("sum ", Total("w", 1, set).get());
}

void unbuildable_set(const Arguments& /*arguments*/) {
  init();
  sends_of_sets_fail = rank() == 1;
  attempt("adding", [] { add_process_set({0, 1}); });
}

// The others are in a join or a shutdown when that rank stops.
void stop_before(const Arguments& arguments) {
  init();
  barrier();
  if (rank() == std::stoi(arguments.at(1))) static_cast<void>(std::raise(SIGSTOP));
  if (arguments.at(0) != "join") return;
  attempt("join", [] { join(); });
  std::exit(1);
}

// Ranks 2 and 0 are one job, and rank 1 is another.
void among(const Arguments& /*arguments*/) {
  int level = 0, own = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  attempt("an outsider", [&] { init_among({.ranks = {(own + 1) % 3}}); });
  attempt("null", [] { init_among({.communicator = MPI_Comm_c2f(MPI_COMM_NULL)}); });
  if (own != 1) attempt("two orders", [&] { init_among({.ranks = {own, 2 - own}}); });
  const Members listed{.ranks = own == 1 ? std::vector{1} : std::vector{2, 0}};
  init_among(listed);
  init_among(listed);
  attempt("others", [] { init_among({.ranks = {0, 1, 2}}); });
  say("listed ", own, " is ", rank(), " with sum ", Total().get(),
      is_homogeneous() ? "" : " uneven");
  shutdown();
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, own / 2, 0, &half);
  init_among({.communicator = MPI_Comm_c2f(half)});
  MPI_Comm_free(&half);
  say("split ", own, " is ", rank(), " with sum ", Total().get());
  MPI_Finalize();
}

// The same without MPI. Then all meet again, except for the rank that it is given.
void among_without_mpi(const Arguments& arguments) {
  const int own = launched_rank().value_or(0);
  attempt("an outsider", [&] { init_among({.ranks = {(own + 1) % 3}}); });
  attempt("a communicator", [] { init_among({.communicator = 0}); });
  init_among({.ranks = own == 1 ? std::vector{1} : std::vector{2, 0}});
  say("listed ", own, " is ", rank(), " with sum ", Total().get());
  shutdown();
  if (!arguments.empty() && own == std::stoi(arguments[0])) return;
  init();
  say_sum();
}

void pretend_even_and_odd_hosts() {
  const bool odd = launched_rank().value_or(0) % 2 == 1;
  setenv("HALAY_HOST_ID", odd ? "odd" : "even", 1);
}

// All ranks run on one hardware thread, whichever host they claim.
void one_core(const Arguments& arguments) {
  bind_to({{std::stoi(arguments.at(0))}});
  pretend_even_and_odd_hosts();
  init();
  say("this rank has 1/", std::lround(1 / runtime().cores()), " of a core");
}

// Every kind of work, until something ends it. With "hosts", even and odd ranks are on a host each.
void churn(const Arguments& arguments) try {
  if (arguments.at(0) == "hosts") pretend_even_and_odd_hosts();
  init();
  say("rank ", rank(), " has pid ", getpid());
  barrier();
  if (rank() == 0) say("all ranks are up");
  const auto buffer = std::make_shared<std::vector<float>>(1 << 20, 1);
  for (int step = 0;; ++step) {
    const ProcessSet set = add_process_set({step % size(), (step + 1) % size()});
    for (int i = 0; i < 20; ++i) {
      Total small("small"), large("large", 300'000);
      if (set.included()) Total("in set", 10'000, set).get();
      for (const Signature& signature :
           {Signature{.shape = {50'000}, .op = Adasum},
            {.collective = Collective::Broadcast, .shape = {50'000}, .root = i % size()},
            {.collective = Collective::Reducescatter, .shape = {50'000}},
            {.collective = Collective::Alltoall, .shape = {size(), 9000}}}) {
        float* half = buffer->data() + buffer->size() / 2;
        runtime().run({.signature = signature,
                       .input = buffer->data(),
                       .output = half,
                       .allocate = [half](std::size_t) { return half; },
                       .owner = buffer});
      }
      small.get();
      large.get();
    }
    remove_process_set(set);
    for (int i = 0; i < 20 * rank(); ++i) Total("uneven", 10'000).get();
    join();
  }
} catch (const Error& error) {
  say(error.what());
  std::exit(1);
}

}  // namespace

Scenarios membership_scenarios() {
  return {{"slow-join", slow_join},
          {"join-and-leave", join_and_leave},
          {"submit-during-join", submit_during_join},
          {"stall-in-set", stall_in_set},
          {"unbuildable-set", unbuildable_set},
          {"stop-before", stop_before},
          {"among", among},
          {"among-without-mpi", among_without_mpi},
          {"one-core", one_core},
          {"churn", churn}};
}

}  // namespace halay::test
