#pragma once

#include "torch_ops/first_error.h"
#include "torch_ops/gradient.h"

namespace halay::detail {

/// Averages CPU gradients that every rank is known to have ready, in the same layouts and order.
/// Those of one dtype go as one op, up to the fusion threshold, which spares each its negotiation.
class GradientGroups {
 public:
  /// `suffix` ends the ops' names. The arguments must outlive it.
  GradientGroups(const std::string& suffix, const Recipe& recipe, FirstError& error)
      : suffix_(suffix), recipe_(recipe), error_(error) {}

  static bool can_take(const at::Tensor& tensor);

  void add(Gradient& gradient);

  /// Returns when no op uses a gradient any more.
  void finish();

 private:
  void submit(Request& group);

  const std::string& suffix_;
  const Recipe& recipe_;
  FirstError& error_;
  std::vector<Request> open_;  // One for each dtype.
  std::vector<Work> submitted_;
};

}  // namespace halay::detail
