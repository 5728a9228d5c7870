#pragma once

// The process's side of the emulated GPUs. All of it is thread-safe, and none of it is ever
// destroyed, since exit handlers use it.

#include <random>
#include <vector>

#include "support/text.h"
#include "tests/gpu/emulator/emulator.h"

namespace halay::emulator {

[[noreturn]] void report_violation(const std::string& text);

template <typename... Parts>
void require(bool rule, const Parts&... text) {
  if (!rule) report_violation(concat(text...));
}

int number_in(const char* variable, int otherwise);

/// The same on each run with one seed, but another for each rank and each call.
std::mt19937 make_generator();

/// The machine's numbers of the GPUs that this process sees.
const std::vector<int>& visible_gpus();

/// The calling thread's, among those. 0 on a new thread.
int current_device();

/// Counts a call. False if it is to fail.
bool attempt(const char* function);

/// The same for a call that needs a context, which it makes on the thread's device. A context on a
/// second GPU is a violation.
bool attempt_on_device(const char* function);

}  // namespace halay::emulator
