// Trains model.h in an elastic job, with halay/rounds.h and without LibTorch.

#include <halay/rounds.h>
#include <halay/runtime.h>
#include <halay/shared_memory.h>
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <sstream>
#include <thread>

#include "runtime/core/launch_environment.h"
#include "support/command_line.h"
#include "support/text.h"
#include "tests/elastic/model.h"
#include "tests/elastic/usage.h"
#include "tests/elastic/worker_log.h"

namespace halay::test {
namespace {

struct Options {
  std::string folder, until, window, slow;
  int epochs = 3, samples = 50, batch = 2, weights = 64, commit_every = 1, step_ms = 0;
  int rounds = 0;
  bool shared = false, joins = false, tries_early_op = false, has_set = false;
  cli::Words faults;
};

Options parse_options(const cli::Words& arguments) {
  Options o;
  const cli::Program program{
      "elastic_worker",
      "Trains an exact model in an elastic job.",
      {{"Options",
        {{"--folder", cli::text(o.folder, "PATH"),
          "Log to PATH/worker-N.log too, without printing steps and commits. A file PATH/fault-N "
          "with the words POINT ACTION is a fault for worker N, as soon as it exists."},
         {"--window", cli::text(o.window, "FILE"),
          "Record a timeline from the first sync to the end"},
         {"--epochs", cli::positive(o.epochs), "The least number of epochs"},
         {"--until", cli::text(o.until, "FILE"), "Begin further epochs until FILE exists"},
         {"--samples", cli::positive(o.samples), "In an epoch"},
         {"--batch", cli::positive(o.batch), "Samples in a step of one rank"},
         {"--weights", cli::positive(o.weights), "Of 8 bytes each"},
         {"--shared", cli::flag(o.shared), "Keep the weights in shared memory"},
         {"--commit-every", cli::positive(o.commit_every), "Steps between commits"},
         {"--step-ms", cli::number(o.step_ms, 0, 1'000'000), "Sleep in each step"},
         {"--slow", cli::text(o.slow, "WORKER"), "This one sleeps 30 ms more"},
         {"--join", cli::flag(o.joins), "End each epoch with commits that only rank 0 makes"},
         {"--early-op", cli::flag(o.tries_early_op), "Try an op on standby"},
         {"--set", cli::flag(o.has_set), "Add a process set in each round, and try the last one"},
         {"--rounds", cli::number(o.rounds, 0, 1'000'000),
          "Let one rank after another fail the first N rounds, and log the usage twice"},
         {"--fault", cli::store(o.faults, "FAULT", [](const std::string& word) { return word; }),
          "WORKER:POINT:STEPS:ACTION. That worker, or all, acts once when it is at POINT (start, "
          "sync, step, vote, save, finish or recovery) after at least STEPS steps. ACTION is kill, "
          "stop, term, exit, throw, abort or hang."}}}}};
  const cli::Result result = cli::parse(program, arguments);
  if (!result.answer.empty()) throw cli::UsageError(result.answer);
  return o;
}

struct Progress {
  std::int64_t epoch = 0, position = 0, steps = 0;
  std::int64_t parent = 0;  // The round of the last step.
};

class Trainer : WorkerLog {
 public:
  explicit Trainer(Options options) : WorkerLog(options.folder), options_(std::move(options)) {
    if (options_.shared) {
      weights_ = {static_cast<std::uint64_t*>(allocate_shared_memory(weights_.size_bytes())),
                  weights_.size()};
    }
    // Only a worker of the first round has weights that are right.
    fill_weights(weights_, elastic::current_round() == 0 ? getpid() : 0);
    save();
    say("start", worker_, getpid(), local_rank(), elastic::current_round(), weights_.size(),
        options_.samples, machine_name());
    if (options_.tries_early_op && elastic::current_round() == 0) try_op("early op", {});
    pass("start");
  }

  void run() {
    for (bool is_member = elastic::enter(); is_member; is_member = elastic::rejoin()) {
      try {
        sync();
        if (!train()) continue;
        pass("finish");
        elastic::finish();
        say("done", elastic::current_round(), rank(), size(), progress_.steps, progress_.parent,
            fingerprint(weights_));
        return;
      } catch (const Error& error) {
        if (!elastic::is_recoverable(error)) throw;
        elastic::abandon(error.reason());
        restore();
        const std::string_view reason = error.reason();
        say("failure", elastic::current_round(), reason.substr(0, reason.find('\n')));
        say_usage();
        pass("recovery");
      }
    }
    say("dismissed");
  }

 private:
  void pass(std::string_view point) {
    std::string who, where, action;
    for (std::string& fault : options_.faults) {
      std::ranges::replace(fault, ':', ' ');
      std::int64_t steps = 0;
      if (!(std::istringstream(fault) >> who >> where >> steps >> action)) continue;
      if ((who != "all" && who != worker_) || where != point || progress_.steps < steps) continue;
      fault.clear();
      act_out(action);
    }
    take_fault(point);
  }

  static void run_in_place(Collective collective, void* data, std::size_t bytes) {
    runtime().run({.signature = {.collective = collective,
                                 .dtype = DataType::UInt64,
                                 .shape = {static_cast<std::int64_t>(bytes / 8)},
                                 .op = ReduceOp::Sum},
                   .input = data,
                   .output = data});
  }

  void try_op(std::string_view label, const ProcessSet& set) const try {
    barrier({.process_set = set});
  } catch (const Error& error) {
    if (elastic::is_recoverable(error)) throw;
    say(label, "of rank", rank(), "of", global_process_set.size(), "refused:", error.reason());
  }

  void renew_set() {
    if (set_.id() != 0) try_op("old set", set_);
    set_ = add_process_set({0});
  }

  void fail_round_on_purpose() const {
    const int round = elastic::current_round();
    if (commits_ == 2 && round <= options_.rounds && rank() == round % size()) act_out("abort");
  }

  // Between two rounds, since what a running one holds depends on timing.
  void say_usage() const {
    const int round = elastic::current_round();
    if (round == options_.rounds / 2 || round == options_.rounds)
      say("usage", round, "heap", mallinfo2().uordblks, usage_of(getpid()));
  }

  void save() {
    saved_progress_ = progress_;
    std::ranges::copy(weights_, saved_weights_.begin());
  }

  void restore() {
    progress_ = saved_progress_;
    std::ranges::copy(saved_weights_, weights_.begin());
  }

  void sync() {
    run_in_place(Collective::Broadcast, &progress_, sizeof(progress_));
    pass("sync");
    run_in_place(Collective::Broadcast, weights_.data(), weights_.size_bytes());
    save();
    say("resume", elastic::current_round(), rank(), size(), local_rank(), progress_.steps,
        fingerprint(weights_));
    elastic::note_resumed();
    commits_ = 0;
    if (options_.has_set) renew_set();
  }

  // False if the ranks are to leave the round.
  bool commit() {
    pass("vote");
    const elastic::Changes changes = elastic::vote();
    pass("save");
    save();
    say("commit", elastic::current_round(), progress_.steps);
    elastic::note_commit();
    ++commits_;
    return !changes.any;
  }

  // The weights are reduced in place, so that an op which writes too late does harm.
  void step() {
    std::vector<int> samples;
    std::string list = concat(progress_.epoch);
    const auto first = static_cast<int>(progress_.position) + rank() * options_.batch;
    for (int sample = first; sample < std::min(first + options_.batch, options_.samples);
         ++sample) {
      samples.push_back(sample);
      list += concat(' ', sample);
    }
    say("step", elastic::current_round(), progress_.steps + 1, progress_.parent, rank(), list);
    apply_samples(weights_, progress_.epoch, samples, /*keeps_weights=*/rank() == 0);
    std::this_thread::sleep_for(std::chrono::milliseconds(options_.step_ms));
    if (worker_ == options_.slow) std::this_thread::sleep_for(std::chrono::milliseconds(30));
    pass("step");
    fail_round_on_purpose();
    run_in_place(Collective::Allreduce, weights_.data(), weights_.size_bytes());
    mark_step();
    ++progress_.steps;
    progress_.parent = elastic::current_round();
    progress_.position += std::int64_t{size()} * options_.batch;
    if (progress_.position < options_.samples) return;
    progress_.position = 0;
    ++progress_.epoch;
  }

  bool is_done() const {
    if (elastic::current_round() <= options_.rounds) return false;
    if (progress_.position > 0 || progress_.epoch < options_.epochs) return false;
    if (options_.until.empty()) return true;
    std::uint64_t exists = access(options_.until.c_str(), F_OK) == 0 ? 1 : 0;
    run_in_place(Collective::Allreduce, &exists, sizeof(exists));
    return exists > 0;
  }

  // False as for commit().
  bool train() {
    if (!options_.window.empty()) start_timeline(options_.window);
    while (!is_done()) {
      step();
      if (options_.joins && progress_.position == 0) {
        if (rank() == 0 && size() > 1 && !commit())
          throw std::runtime_error("a vote has ended the round during a join");
        join();
      }
      if (progress_.steps % options_.commit_every == 0 && !commit()) return false;
    }
    if (!options_.window.empty()) stop_timeline();
    return true;
  }

  Options options_;
  const std::string worker_ = worker();
  int commits_ = 0;  // In this round.
  ProcessSet set_;
  std::vector<std::uint64_t> own_weights_ = std::vector<std::uint64_t>(options_.weights);
  std::vector<std::uint64_t> saved_weights_ = own_weights_;
  Weights weights_ = own_weights_;
  Progress progress_, saved_progress_;
};

}  // namespace
}  // namespace halay::test

int main(int argc, char** argv) try {
  const auto options = halay::test::parse_options({argv + 1, argv + argc});
  halay::init();
  halay::test::Trainer(options).run();
} catch (const std::exception& error) {
  std::cerr << halay::concat(error.what(), '\n');
  return 1;
}
