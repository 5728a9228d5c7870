#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

namespace halay {

/// A rank that will submit nothing more, and the names that it still has pending.
struct Departure {
  int rank;
  std::vector<std::string> pending;
};

/// Which names can still complete once ranks have left: those that every one of them has pending.
class Departures {
 public:
  /// Returns false if this tells nothing new, so that it need not be passed on.
  bool add(const Departure& departure) {
    Names names(departure.pending.begin(), departure.pending.end());
    if (!known_.empty()) {
      const Names& possible = known_.back().possible;
      std::erase_if(names, [&](const std::string& name) { return !possible.contains(name); });
      if (names.size() == possible.size()) return false;
      if (known_.back().rank == departure.rank) known_.pop_back();
    }
    known_.push_back({departure.rank, std::move(names)});
    return true;
  }

  /// A rank that has left without `name`, if there is one.
  std::optional<int> lacking(const std::string& name) const {
    for (const Step& step : known_) {
      if (!step.possible.contains(name)) return step.rank;
    }
    return std::nullopt;
  }

 private:
  using Names = std::set<std::string>;
  struct Step {
    int rank;
    Names possible;  // A subset of the step before.
  };
  std::vector<Step> known_;
};

}  // namespace halay
