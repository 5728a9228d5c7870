#pragma once

// For the programs that job tests start: `PROGRAM NAME [ARGS...]`. They print what they see, and
// the tests judge that.

#include <halay/error.h>

#include <iostream>
#include <map>
#include <vector>

#include "support/text.h"

namespace halay::test {

using Arguments = std::vector<std::string>;
using Scenarios = std::map<std::string, void (*)(const Arguments&)>;

inline void run_scenario(const Scenarios& scenarios, int argc, char** argv) {
  const Arguments words(argv + 1, argv + argc);
  scenarios.at(words.at(0))({words.begin() + 1, words.end()});
}

template <typename... Parts>
void say(const Parts&... parts) {
  std::cout << concat(parts..., '\n') << std::flush;
}

template <typename Action>
void attempt(const std::string& who, Action action) {
  try {
    action();
    say(who, " succeeded");
  } catch (const Error& error) {
    say(who, " caught ", error.what());
  }
}

}  // namespace halay::test
