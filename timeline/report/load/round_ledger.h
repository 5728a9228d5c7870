#pragma once

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "timeline/report/summary/elastic_summary.h"
#include "timeline/report/summary/reader.h"

namespace halay::report {

/// What halayrun and the members say about the time of one round.
struct RoundAccount {
  /// One member's, as of its latest mark.
  struct Entry {
    bool has_ended = false;
    double commits = 0;
    double from = 0, kept = 0, end = 0;
    double syncing = 0, committing = 0;
    bool has_failed = false;
    double steps_since_commit = 0;
  };

  int round = 0;
  std::vector<int> workers{};
  std::string cause{};       ///< Why the round before has failed.
  std::string departures{};  ///< Who has left it in order, and why.
  double waited = HUGE_VAL;  ///< The least of any member, which none has spent on the others.

  /// That of the survivor with the latest commit, since the next round starts from its state.
  /// Nothing if the round has failed before its sync ended.
  std::optional<Entry> entry{};

  /// A member's ROUND_BEGIN, SYNC, COMMIT or ROUND_END.
  void take(std::string_view name, const TraceEvent& event);
};

/// Adds rounds up, in their order, so that every moment counts exactly once.
class RoundLedger {
 public:
  void add(const RoundAccount& round);
  const ElasticSummary& summary() const { return summary_; }

 private:
  void add_change(const RoundAccount& round, const RoundAccount::Entry& before, double resumed);

  ElasticSummary summary_;
  std::optional<RoundAccount::Entry> last_;  // Of the last round that has trained.
  std::vector<int> last_workers_;
  double counted_until_ = 0;
  double waited_ = 0;  // Since then, like the next two.
  std::string cause_;  // The first.
  std::string departures_;
};

}  // namespace halay::report
