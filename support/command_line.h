#pragma once

// The command lines of all programs: a table of options, which glibc's getopt_long parses and its
// argp explains.

#include <charconv>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "support/text.h"

namespace halay::cli {

using Words = std::vector<std::string>;

/// A mistake on the command line, and the exit code that goes with it.
struct UsageError : std::runtime_error {
  using std::runtime_error::runtime_error;
  static constexpr int kExitCode = 2;
};

/// What an option does with its value. The functions below make the usual kinds.
struct Target {
  std::string label;  ///< Stands for the value in the help. Empty if the option takes none.
  std::function<void(const std::string&)> take;  ///< Throws UsageError for a bad value.
  std::string note{};                            ///< Ends the option's help, as a default does.
  std::function<void()> clear{};                 ///< Only for a list, whose default it drops.
};

struct Option {
  std::string names;  ///< As "-np,-n,--num-proc". Messages use the first with two dashes.
  Target target;
  std::string help;  ///< If empty, the help leaves the option out.
  Words excludes{};
  Words needs{};  ///< At least one of these.
  bool required = false;
  bool takes_options = false;  ///< Its value is another program's options, and may look like any.
  bool takes_pair = false;     ///< Its value is two numbers: "1,9", or as two words.
};

struct Group {
  std::string title;
  std::vector<Option> options;
};

/// The words that belong to no option.
struct Operands {
  std::string label{};     ///< For the help, as "PROGRAM [ARGS...]".
  Words* words = nullptr;  ///< Null if the program takes none.
  bool end_options = false;
};

struct Program {
  std::string name;
  std::string description;
  std::vector<Group> groups;
  Operands operands{};
  std::string version{};  ///< Unless empty, there is a --version.
  std::string footer{};
};

struct Result {
  struct Given {
    std::string name;
    std::string group;
  };
  std::vector<Given> given;  ///< In the order of the command line.
  std::string answer;  ///< To --help or --version. Unless empty, the caller prints it and ends.
};

/// Hands each option's value to its target, in order. A long name may be cut short if it stays
/// unique. Prints nothing, and throws UsageError. Not thread-safe, since getopt_long is not.
Result parse(const Program& program, Words arguments);

template <typename T, typename Read>
Target store(T& target, const std::string& label, const Read& read) {
  return {label, [&target, read](const std::string& word) { target = read(word); }};
}

/// A list takes commas, and may be given again. In a program without operands it also takes the
/// words that follow it.
template <typename T, typename Read>
Target store(std::vector<T>& target, const std::string& label, const Read& read) {
  return {.label = label + ",...",
          .take = [&target, read](const std::string& word) { target.push_back(read(word)); },
          .clear = [&target] { target.clear(); }};
}

Target flag(bool& target);

template <typename Text>
Target text(Text& target, const std::string& label) {
  return store(target, label, [](const std::string& word) { return word; });
}

/// One of `names`, or a list of them.
Target choice(std::string& target, const Words& names);
Target choice(Words& target, const Words& names);

/// Sizes such as 4, 64KiB and 256MB, from 1 to `most`.
Target sizes(std::vector<std::size_t>& target, std::size_t most);

/// Reads a decimal number, and returns whether it fits into T.
template <typename T>
bool read_number(const std::string& word, T& value) {
  const char* end = word.data() + word.size();
  const auto [stop, error] = std::from_chars(word.data(), end, value);
  if (stop == end && !word.empty()) return error == std::errc{};
  throw UsageError(quote(word) + " is not a " + (std::is_integral_v<T> ? "whole " : "") + "number");
}

/// A number or a list of them. The help shows a single default that is in the range.
template <typename Numbers, typename T>
Target number(Numbers& target, T least, T most) {
  Target result = store(target, "N", [least, most](const std::string& word) {
    T value{};
    if (read_number(word, value) && value >= least && value <= most) return value;
    throw UsageError(concat(quote(word), " is not in range ", least, " to ", most));
  });
  if constexpr (std::is_arithmetic_v<Numbers>) {
    if (target >= least && target <= most) result.note = concat("Default: ", target);
  }
  return result;
}

template <typename T>
Target positive(T& target) {
  Target result = store(target, "N", [](const std::string& word) {
    T value{};
    if (read_number(word, value) && value > 0 && value <= T{1'000'000'000}) return value;
    throw UsageError("must be above 0 and at most 1e9, not " + quote(word));
  });
  result.note = concat("Default: ", target);
  return result;
}

}  // namespace halay::cli
