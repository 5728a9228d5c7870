#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "tests/support/errors.h"
#include "tests/support/scratch.h"

namespace halay::test {

using Words = std::vector<std::string>;

/// A command that runs in a scratch folder, with its two outputs in one file.
class Job {
 public:
  /// `settings` are "NAME=value". The test fails if the job runs past `limit`.
  explicit Job(const Words& command, const Words& settings = {},
               std::chrono::seconds limit = std::chrono::seconds(60));
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  /// Waits for its end. 128 + N if signal N ended it.
  int status();

  /// Waits for its end.
  std::string output();

  /// Waits until the output holds `text`.
  void await(const std::string& text);

  /// Waits until the output holds `label`, and gives the number after it.
  int await_number(const std::string& label);

  /// Waits for its end.
  std::string last_line();

  /// How often the whole output holds `text`.
  int count(const std::string& text);

  /// The number after each `label` in the whole output.
  std::vector<double> numbers_after(const std::string& label);

  pid_t pid() const { return pid_; }
  const Scratch& folder() const { return folder_; }

 private:
  bool is_over();

  Scratch folder_;
  std::chrono::steady_clock::time_point deadline_;
  pid_t pid_;
  int status_ = -1;
};

/// Whether HALAY_TEST_WITHOUT_MPI is set. halayrun_with() and what builds on it then give --gloo.
bool runs_without_mpi();

/// `halayrun ARGUMENTS...`, for arguments that launch a job.
Words halayrun_with(const Words& arguments);

/// `halayrun -np RANKS --no-tag-output COMMAND...`
Words on_ranks(int ranks, const Words& command);

/// `mpirun -np RANKS COMMAND...`
Words under_mpirun(int ranks, const Words& command);

/// on_ranks() for one of scenarios.cpp, in the build that HALAY_TEST_SCENARIO names.
Words scenario(int ranks, const Words& arguments);
std::string scenario_program();

/// Settings for a report after 0.5 s, and a failure after `timeout` seconds.
Words stall_limits(const std::string& timeout);

/// The setting for jobs whose other ranks sleep through a failure.
inline constexpr const char* kShortGrace = "HALAY_GRACE_PERIOD=0.3";

bool is_running(pid_t pid);

/// Whether `condition` comes true within `limit`.
bool soon(const std::function<bool()>& condition,
          std::chrono::seconds limit = std::chrono::seconds(10));

/// Succeeds if the job exits with 0 and its output holds each of `parts`.
testing::AssertionResult succeeds(Job& job, std::initializer_list<std::string_view> parts = {});

}  // namespace halay::test
