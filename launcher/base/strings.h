#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/clock.h"

namespace halay::launcher {

using StringList = std::vector<std::string>;

/// The parts between any of `separators`, without empty ones.
StringList split(std::string_view text, std::string_view separators);

/// Takes the whole lines out of `text`, which keeps the rest.
StringList take_lines(std::string& text);

std::string join(const StringList& words, std::string_view separator);

void append(StringList& words, const StringList& more);

/// Changes only ASCII letters.
std::string lower_case(std::string text);

/// The value of a text that is only digits, if it fits.
std::optional<int> whole_number(std::string_view text);

/// "1 rank" or "2 ranks".
std::string counted(long count, std::string_view noun);

/// "30 s" or "0.5 s".
std::string in_seconds(Duration time);

/// Whether a shell takes `word` literally, without quotes.
bool is_plain(std::string_view word);

/// A line that a POSIX shell takes apart into `words`.
std::string for_shell(const StringList& words);

/// Turns any word into one that shells and mpirun pass on untouched: mpirun would take ":" or
/// "--mca" among a program's arguments for its own. A simple word stays as it is.
std::string encode(const std::string& word);
std::string decode(const std::string& word);

/// Any words as one line of plain text, and back.
std::string pack(const StringList& words);
StringList unpack(std::string_view line);

/// 128 random bits, as letters and digits.
std::string random_word();

/// A byte as "%XX", and a text with each of those undone.
std::string escape(char byte);
std::string unescape(std::string_view text);

}  // namespace halay::launcher
