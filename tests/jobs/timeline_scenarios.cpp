// The programs of the tests for the timeline and for hangs.

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/jobs/sum.h"

namespace halay::test {
namespace {

using namespace std::chrono_literals;

void traced(const Arguments& arguments) {
  init();
  for (int step = 0; step < std::stoi(arguments.at(0)); ++step) {
    std::vector<Total> sums;
    {
      const Span span("submit <b>\"all\"</b>");
      for (const char* name : {"w1", "w2", "\"odd\\\n\xc3\xa9"}) sums.emplace_back(name, 100'000);
    }
    for (Total& sum : sums) sum.get();
    if (step == 0) attempt("mismatch", [] { Total("bad", rank() + 1).get(); });
    barrier({.name = "fence"});
    mark_step();
  }
  std::ofstream("unstuck").put('\n');
}

// Of 10,000 steps, rank 2 is late in 11, which are recorded.
void window(const Arguments& /*arguments*/) {
  init();
  for (int step = 0; step < 10'000; ++step) {
    if (step == 100) start_timeline("timeline.json");
    if (rank() == 2 && step >= 100 && step <= 110) std::this_thread::sleep_for(20ms);
    Total("w", 10'000).get();
    mark_step();
    if (step != 110) continue;
    stop_timeline();
    if (rank() == 0) std::filesystem::copy("timeline.json", "at-stop.json");
  }
}

void switches(const Arguments& /*arguments*/) {
  const Span early("before init");
  init();
  stop_timeline();
  attempt("a bad path", [] { start_timeline("no/such/folder.json"); });
  attempt("a full disk", [] { start_timeline("/dev/full"); });
  attempt("no path", [] { start_timeline(""); });
  attempt("a tiny limit", [] { start_timeline("tiny.json", {.max_bytes = 10}); });
  attempt("different calls", [] { rank() == 1 ? stop_timeline() : start_timeline("never.json"); });
  std::optional<Total> across;
  if (rank() != 1) across.emplace("across");
  start_timeline("first.json");
  if (rank() == 1) across.emplace("across");
  across->get();
  Total("one").get();
  start_timeline("second.json");
  Total("two").get();
  if (rank() != 0) {
    start_timeline("third.json");
    Total("three").get();
    stop_timeline();
  }
  join();
}

// Timelines come and go while other threads run ops and spans.
void switch_under_load(const Arguments& /*arguments*/) {
  init();
  std::vector<std::jthread> threads;
  threads.reserve(2);
  for (const char* name : {"a", "b"}) {
    threads.emplace_back([name] {
      for (int step = 0; step < 300; ++step) {
        const Span span(name);
        Total(name, 3000).get();
        mark_step();
      }
    });
  }
  for (int round = 0; round < 10; ++round) {
    start_timeline(concat(round, ".json"));
    for (int step = 0; step < 10; ++step) barrier({.name = "fence"});
    if (round % 2 == 0) stop_timeline();
  }
}

// Rank 1 exits with the given status once the timeline is over.
void exit_late(const Arguments& arguments) {
  init();
  const int own = rank();
  barrier();
  if (arguments.at(0) == "stop") stop_timeline();
  shutdown();
  const int status = own == 1 ? std::stoi(arguments.at(1)) : 0;
  if (status > 128) static_cast<void>(raise(status - 128));
  if (status != 0) std::exit(status);
}

void fences(const Arguments& /*arguments*/) {
  init();
  for (int step = 0; step < 300; ++step) {
    std::this_thread::sleep_for(10ms);
    barrier({.name = "fence"});
  }
}

// Ranks 0 and 1 wait for rank 2, which is busy or waits for another tensor.
void hang(const Arguments& arguments) {
  if (arguments.at(0) == "own-handler") {
    static_cast<void>(
        std::signal(SIGUSR1, [](int) { std::ignore = write(1, "own handler\n", 12); }));
  }
  init();
  for (int step = 0; step < 20; ++step) Total(concat("step.", step)).get();
  std::optional<Total> sum;
  if (rank() != 2 || arguments.at(0) == "deadlock") sum.emplace(rank() == 2 ? "other" : "loss");
  say("rank ", rank(), " hangs as ", getpid());
  if (sum) sum->get();
  while (true) pause();
}

}  // namespace

Scenarios timeline_scenarios() {
  return {{"traced", traced},      {"window", window},
          {"switches", switches},  {"switch-under-load", switch_under_load},
          {"fences", fences},      {"hang", hang},
          {"exit-late", exit_late}};
}

}  // namespace halay::test
