#pragma once

namespace halay::cuda {

/// While the application captures a CUDA graph, a query, an allocation or a free on any thread
/// would fail and spoil the capture. This exempts the calling thread, whose device must be
/// selected. It must also cover the application's own code that the runtime calls, at moments of
/// its choice.
class IgnoreCaptures {
 public:
  IgnoreCaptures();
  IgnoreCaptures(const IgnoreCaptures&) = delete;
  IgnoreCaptures& operator=(const IgnoreCaptures&) = delete;
  ~IgnoreCaptures();  // NOLINT(performance-trivially-destructible): only without CUDA.

 private:
  [[maybe_unused]] int former_mode_ = 0;
};

}  // namespace halay::cuda
