#pragma once

#include <exception>

namespace halay::detail {

/// Lets a series of ops run to its end although some fail, so that none is left in flight and the
/// ranks stay in step.
class FirstError {
 public:
  template <typename Action>
  void attempt(Action action) {
    try {
      action();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  explicit operator bool() const { return error_ != nullptr; }

  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  std::exception_ptr error_;
};

}  // namespace halay::detail
