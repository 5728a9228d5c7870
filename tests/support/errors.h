#pragma once

#include <gtest/gtest.h>
#include <halay/error.h>

#include <initializer_list>
#include <string_view>

namespace halay::test {

/// Succeeds if `text` holds each of `parts`.
inline testing::AssertionResult mentions(std::string_view text,
                                         std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (text.find(part) != std::string_view::npos) continue;
    return testing::AssertionFailure() << "\"" << part << "\" is missing from:\n" << text;
  }
  return testing::AssertionSuccess();
}

/// Succeeds if `action` throws an Error with this code whose message holds each of `parts`.
template <typename Action>
testing::AssertionResult fails(ErrorCode code, std::initializer_list<std::string_view> parts,
                               const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code) return mentions(error.what(), parts);
    return testing::AssertionFailure()
           << "code " << static_cast<int>(error.code()) << " came with: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace halay::test
