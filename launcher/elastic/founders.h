#pragma once

#include <optional>

#include "launcher/base/failure.h"
#include "launcher/elastic/round.h"
#include "launcher/elastic/worker.h"

namespace halay::launcher {

/// The workers that were started first, which are the job until a round has formed. None ever forms
/// if the program does not call init(), or chooses the members of its groups itself, as with
/// torch.distributed's reconfigure. It is a pure state machine.
class Founders {
 public:
  /// `round` is the job's present one, and must outlive it.
  explicit Founders(const Round& round) : round_(round) {}

  /// For each of the workers that are started first.
  void add(Worker& worker);

  /// The program has taken the worker into a group of its own, which makes it a founder. False if
  /// that does not count, since the job has rounds.
  bool take_grouping(Worker& worker);

  /// A worker that is no member of a round has failed. Returns why the job is to end, if it is.
  std::optional<Failure> take_loss(const Worker& worker, const Loss& loss);

  /// A worker that is no member of a round is dismissed.
  void take_dismissal(const Worker& worker);

  /// Whether the job consists of its founders, and the worker is one of them.
  bool is_part_of_job(const Worker& worker) const;

  /// Whether the worker may have trained, and so have something to save, without any round.
  bool has_trained_in_group(const Worker& worker) const;

  /// How many workers have dropped out before the first round, which need not wait for as many.
  int count_dropouts() const { return dropouts_; }

 private:
  bool is_before_rounds() const { return round_.number == 0; }

  const Round& round_;
  int left_ = 0;
  int dropouts_ = 0;
  bool has_own_groups_ = false;
};

}  // namespace halay::launcher
