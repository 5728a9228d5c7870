#pragma once

#include <algorithm>

#include "timeline/report/summary/reader.h"

namespace halay::report {

/// Judges whether one rank ever reduced its gradients, by an optimizer or by hand.
class GradientCheck {
 public:
  void see_tensor(std::string_view name, const Fields& args) {
    if (proven_ || args.find("batch") == nullptr) return;
    const std::string_view collective = args.text("collective"), dtype = args.text("dtype");
    handles_model_ |= name.starts_with("parameter.") || name.starts_with("grad.");
    const bool early = args.number("early") > 0;
    sent_ |= early || name.starts_with("grad.");
    if (early) return;
    if (name.starts_with("optimizer.gradients") || name.starts_with("optimizer.changes") ||
        (collective == "allgather" && has(name, "grad") && has(name, "of4"))) {
      proven_ = true;  // The last is a sparse allreduce.
    } else if (has(collective, "reduce") && (has(dtype, "float") || has(dtype, "complex")) &&
               !name.starts_with("sync_batch_norm")) {
      in_this_pass_ += args.number("bytes");
      most_in_a_pass_ = std::max(most_in_a_pass_, in_this_pass_);
      largest_ = std::max(largest_, args.number("bytes"));
    }
  }

  /// DDP has waited for a bucket, however far a hook has compressed it.
  void see_future_wait() { proven_ = true; }

  /// What hooks send early counts only if an optimizer then waits for it.
  void see_synchronize() { proven_ |= sent_; }

  void see_backward(double gradient_bytes) {
    in_this_pass_ = 0;
    if (gradient_bytes > 0 && (expected_ == 0 || gradient_bytes < expected_))
      expected_ = gradient_bytes;
  }

  /// Compression leaves a quarter of the bytes at least. Metrics are rarely that large.
  bool has_reduced() const {
    return proven_ ||
           (expected_ > 0 ? most_in_a_pass_ >= expected_ / 4 : largest_ > kBytesOfAFewNumbers);
  }

  /// Whether the program has given its parameters to Halay, which one with DDP has no need to do.
  bool handles_model() const { return handles_model_; }

 private:
  static constexpr double kBytesOfAFewNumbers = 64;

  static bool has(std::string_view text, std::string_view part) {
    return text.find(part) != std::string_view::npos;
  }

  bool proven_ = false, sent_ = false, handles_model_ = false;
  double expected_ = 0, in_this_pass_ = 0, most_in_a_pass_ = 0, largest_ = 0;
};

}  // namespace halay::report
