#include "launcher/base/strings.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>

#include "launcher/base/failure.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

bool is_among(char c, std::string_view signs) {
  return std::isalnum(static_cast<unsigned char>(c)) != 0 || signs.find(c) != std::string::npos;
}

bool is_simple(char c) {
  return is_among(c, "./_-");
}

}  // namespace

StringList split(std::string_view text, std::string_view separators) {
  StringList parts;
  for (std::size_t begin = 0; begin < text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, begin), text.size());
    if (end > begin) parts.emplace_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

StringList take_lines(std::string& text) {
  StringList lines;
  std::size_t begin = 0;
  for (std::size_t end = 0; (end = text.find('\n', begin)) != std::string::npos; begin = end + 1)
    lines.push_back(text.substr(begin, end - begin));
  text.erase(0, begin);
  return lines;
}

std::string join(const StringList& words, std::string_view separator) {
  std::string text;
  for (const std::string& word : words) {
    if (&word != words.data()) text += separator;
    text += word;
  }
  return text;
}

void append(StringList& words, const StringList& more) {
  words.insert(words.end(), more.begin(), more.end());
}

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

std::optional<int> whole_number(std::string_view text) {
  int value = 0;
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || stop != text.end() || text.starts_with('-')) return std::nullopt;
  return value;
}

std::string counted(long count, std::string_view noun) {
  return concat(count, ' ', noun, count == 1 ? "" : "s");
}

std::string in_seconds(Duration time) {
  return concat(std::chrono::duration<double>(time).count(), " s");
}

bool is_plain(std::string_view word) {
  return !word.empty() &&
         std::ranges::all_of(word, [](char c) { return is_among(c, "./_-+%,:=@"); });
}

std::string for_shell(const StringList& words) {
  StringList quoted = words;
  for (std::string& word : quoted) {
    if (is_plain(word)) continue;
    std::string text = "'";
    for (const char c : word) {
      if (c == '\'') {
        text += R"('\'')";
      } else {
        text += c;
      }
    }
    word = text + '\'';
  }
  return join(quoted, " ");
}

std::string encode(const std::string& word) {
  if (!word.empty() && word.front() != '-' && std::ranges::all_of(word, is_simple)) return word;
  std::string out = "+";
  for (const char c : word) {
    if (is_simple(c)) {
      out += c;
    } else {
      out += escape(c);
    }
  }
  return out;
}

std::string decode(const std::string& word) {
  return word.starts_with('+') ? unescape(word.substr(1)) : word;
}

std::string pack(const StringList& words) {
  StringList encoded = words;
  std::ranges::transform(words, encoded.begin(), encode);
  return join(encoded, ",");
}

StringList unpack(std::string_view line) {
  StringList words = split(line, ",");
  std::ranges::transform(words, words.begin(), decode);
  return words;
}

std::string random_word() {
  std::array<char, 16> bytes{};
  if (getentropy(bytes.data(), bytes.size()) != 0)
    throw Failure(EXIT_FAILURE, "cannot get random bytes: " + system_reason());
  std::string word;
  for (const char byte : bytes) word += escape(byte).substr(1);
  return word;
}

std::string escape(char byte) {
  constexpr std::string_view kHex = "0123456789ABCDEF";
  const auto value = static_cast<unsigned char>(byte);
  return {'%', kHex[value >> 4], kHex[value & 15]};
}

std::string unescape(std::string_view text) {
  std::string out;
  for (std::size_t i = 0; i < text.size(); ++i) {
    unsigned char byte = text[i];
    if (byte == '%' && i + 2 < text.size()) {
      std::from_chars(&text[i + 1], &text[i + 1] + 2, byte, 16);
      i += 2;
    }
    out += static_cast<char>(byte);
  }
  return out;
}

}  // namespace halay::launcher
