#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "timeline/report/summary/step_histogram.h"

namespace halay::report {

/// What divides a rank's time into steps. A later one is better, and replaces an earlier one.
enum class Basis { Whole, Backwards, Steps };

/// Sums over all ranks for one name. Times are microseconds.
struct Cost {
  double count = 0;
  double bytes = 0;
  double time = 0;     ///< A tensor's share of its batches; a span's time outside the model.
  double waiting = 0;  ///< For the last rank.
  double small = 0;    ///< Blocked on it, if it is small and the user's own.

  Cost& operator+=(const Cost& other);
};

/// Costs by name, in bounded memory. What a rank spends is pending until it is known to lie between
/// two of its steps.
class CostTable {
 public:
  enum class Kind : char { Tensor, Span, Rank };

  struct Line {
    std::string name;
    Cost cost;
  };

  void add(int rank, Kind kind, std::string_view name, const Cost& cost);

  /// What the rank has pending lies between two marks of that basis, in a step of that bin.
  void settle(int rank, Basis basis, int bin = 0);

  /// Of the steps in `bins`; with Whole, of all times. Names beyond the limits share one line.
  std::vector<Line> lines(Kind kind, Basis basis, const Bins& bins);

 private:
  struct Cell {
    Basis basis;
    int bin;
    Cost cost;
  };
  using Cells = std::vector<Cell>;

  Cells& find(Kind kind, std::string_view name);
  Cost& cell_of(Cells& cells, Basis basis, int bin);

  std::unordered_map<std::string, Cells> by_key_;
  std::size_t cell_count_ = 0;
  std::size_t key_bytes_ = 0;
  std::string key_;

  struct Pending {
    std::unordered_map<Cells*, Cost> costs;
    Basis last = Basis::Whole;
    int last_bin = 0;
  };
  std::unordered_map<int, Pending> pending_;
  std::size_t pending_count_ = 0;
};

}  // namespace halay::report
