#pragma once

#include <optional>
#include <string>

#include "launcher/base/failure.h"
#include "launcher/elastic/failure_streak.h"
#include "launcher/elastic/worker.h"

namespace halay::launcher {

/// What has happened in one round. Round 0 is the time before the first has formed.
struct Round {
  int number = 0;
  int size = 0;
  int finished = 0;
  std::string failure{};             ///< For the members.
  std::optional<Cause> cause{};      ///< The first of its workers that was lost.
  std::optional<Cause> complaint{};  ///< The first reason with which one has enlisted, or a cut.
  std::string first_to_end{};        ///< The name of the first whose program has ended well.
  std::string first_ending{};        ///< "exited with code 0"
  std::optional<Duration> first_enlisted_at{};
  bool is_closed = false;         ///< All of its members have left it.
  bool suspects_network = false;  ///< The next one forms only once its hosts reach each other.

  /// `training` are the workers that are still in the round.
  void count_finishes(const Workers& training);

  /// Once a program has ended well, no round can follow. Returns why the job fails, if it does.
  std::optional<Failure> judge_end(const Workers& training, bool has_members) const;
};

/// Those of the `enlisted` workers that make up the next round, in the order of their ranks.
Workers choose_members(Workers enlisted, int max_np);

/// Whether it is time to halt for those of the `workers` that wait to join.
bool are_newcomers_ready(const Workers& workers, Duration now);

}  // namespace halay::launcher
