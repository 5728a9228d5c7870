#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <iomanip>
#include <iostream>
#include <sstream>

/// A line that is redrawn on a terminal. Elsewhere it prints ten lines in all.
class Progress {
 public:
  Progress(std::int64_t steps, std::string unit) : steps_(steps), unit_(std::move(unit)) {}

  /// `step` counts from 1, and `items` is what all ranks have worked through since the last call.
  void show(std::int64_t step, double loss, std::int64_t items) {
    items_ += items;
    const std::int64_t tenths = step * 10 / steps_;
    if (!terminal_ && tenths == shown_tenths_) return;
    shown_tenths_ = tenths;
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
    std::ostringstream line;
    if (terminal_) line << '\r';
    line << '[' << std::string(step * kWidth / steps_, '=')
         << std::string(kWidth - step * kWidth / steps_, ' ') << "] step " << step << '/' << steps_
         << std::fixed << std::setprecision(3) << "  loss " << loss << std::setprecision(0) << "  "
         << static_cast<double>(items_) / elapsed.count() << ' ' << unit_ << "/s";
    if (terminal_) line << "\033[K";
    if (!terminal_ || step >= steps_) line << '\n';
    std::cout << line.str() << std::flush;
  }

 private:
  static constexpr std::int64_t kWidth = 20;

  // mpirun gives every rank a terminal, so halayrun says what the user's output really is.
  static bool on_terminal() {
    const char* told = std::getenv("HALAYRUN_TERMINAL");
    return told != nullptr ? *told == '1' : isatty(STDOUT_FILENO) != 0;
  }

  std::int64_t steps_;
  std::string unit_;
  bool terminal_ = on_terminal();
  std::int64_t items_ = 0;
  std::int64_t shown_tenths_ = -1;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};
