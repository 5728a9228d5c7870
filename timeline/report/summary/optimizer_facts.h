#pragma once

#include <algorithm>

#include "timeline/report/summary/reader.h"

namespace halay::report {

/// What the event OPTIMIZER says of a distributed optimizer. Older traces have only its name.
struct OptimizerFacts {
  enum class Exchange { Other, Allreduce, Sharded, LowRank };
  /// What a sharded update would divide among the ranks.
  enum class Sharding { Refused, Elements, Tensors };

  /// The dense gradients of one shape. A vector has one column.
  struct Shape {
    double rows = 0, columns = 0, element_bytes = 0, count = 0;

    double elements() const { return rows * columns; }
    double bytes() const { return elements() * element_bytes; }
  };

  explicit OptimizerFacts(const Fields& args)
      : class_name(args.text("class").substr(0, kLongestClassName)),
        members(args.number("members")),
        wire_bytes(args.number("wire_bytes")),
        has_sparse(args.number("sparse") > 0),
        has_step_hooks(args.number("step_hooks") > 0) {
    if (args.text("exchange") == "allreduce") exchange = Exchange::Allreduce;
    if (args.text("exchange") == "sharded") exchange = Exchange::Sharded;
    if (args.text("exchange") == "low rank") exchange = Exchange::LowRank;
    if (args.text("sharding") == "elements") sharding = Sharding::Elements;
    if (args.text("sharding") == "tensors") sharding = Sharding::Tensors;

    const Field *rows = args.find("rows"), *columns = args.find("columns");
    const Field *sizes = args.find("element_bytes"), *counts = args.find("counts");
    if (rows == nullptr || columns == nullptr || sizes == nullptr || counts == nullptr) return;
    const std::size_t length = std::min({rows->numbers.size(), columns->numbers.size(),
                                         sizes->numbers.size(), counts->numbers.size()});
    if (length > kMostShapes) return;
    for (std::size_t i = 0; i < length; ++i) {
      shapes.push_back(
          {rows->numbers[i], columns->numbers[i], sizes->numbers[i], counts->numbers[i]});
    }
  }

  static constexpr std::size_t kLongestClassName = 256, kMostShapes = 10'000;

  std::string class_name;
  Exchange exchange = Exchange::Other;
  Sharding sharding = Sharding::Refused;
  double members;
  double wire_bytes;  ///< Of the dense gradients, in the type in which they travel.
  bool has_sparse;
  bool has_step_hooks;
  std::vector<Shape> shapes;
};

}  // namespace halay::report
