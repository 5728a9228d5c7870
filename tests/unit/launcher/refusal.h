#pragma once

#include <functional>

#include "launcher/base/failure.h"
#include "tests/support/errors.h"

namespace halay::launcher {

/// Succeeds if `action` throws a Failure with this code whose message holds each of `parts`.
inline testing::AssertionResult refuses(const std::function<void()>& action,
                                        std::initializer_list<std::string_view> parts,
                                        int code = kUsage) {
  try {
    action();
  } catch (const Failure& failure) {
    if (failure.code == code) return test::mentions(failure.what(), parts);
    return testing::AssertionFailure()
           << "code " << failure.code << " came with: " << failure.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace halay::launcher
