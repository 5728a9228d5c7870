#include "timeline/record/events.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>

namespace halay::timeline {
namespace {

void append_number(std::string& out, std::int64_t value) {
  std::array<char, 24> digits{};
  out.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
}

// Microseconds with three decimals, from whole nanoseconds, so that nested spans stay nested.
void append_time(std::string& out, Nanoseconds time) {
  const std::int64_t nanoseconds = std::max<std::int64_t>(time.count(), 0);
  append_number(out, nanoseconds / 1000);
  append_number(out, 1000 + nanoseconds % 1000);
  out[out.size() - 4] = '.';
}

void append_string(std::string& out, std::string_view text) {
  const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, plain)) {
    out.append(1, '"').append(text).append(1, '"');
    return;
  }
  out += nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void List::add(std::int64_t value) {
  if (!json_.empty()) json_ += ',';
  append_number(json_, value);
}

void List::add(std::string_view value) {
  if (!json_.empty()) json_ += ',';
  append_string(json_, value);
}

Args& Args::add(std::string_view key, std::int64_t value) {
  add_key(key);
  append_number(json_, value);
  return *this;
}

Args& Args::add(std::string_view key, std::string_view value) {
  add_key(key);
  append_string(json_, value);
  return *this;
}

Args& Args::add(std::string_view key, Nanoseconds value) {
  add_key(key);
  append_time(json_, value);
  return *this;
}

Args& Args::add(std::string_view key, const List& values) {
  add_key(key);
  json_.append(1, '[').append(values.json_).append(1, ']');
  return *this;
}

void Args::add_key(std::string_view key) {
  json_.append(json_.empty() ? "\"" : ",\"").append(key).append("\":");
}

Event::Event(std::string& lines, char phase, std::string_view name, int pid, int tid)
    : lines_(lines) {
  lines_.append(",\n{\"ph\":\"").append(1, phase).append(R"(","name":)");
  append_string(lines_, name);
  append_number(lines_.append(R"(,"pid":)"), pid);
  append_number(lines_.append(R"(,"tid":)"), tid);
}

Event& Event::add(std::string_view key, std::string_view word) {
  lines_.append(",\"").append(key).append("\":\"").append(word).append(1, '"');
  return *this;
}

Event& Event::add(std::string_view key, Nanoseconds time) {
  append_time(lines_.append(",\"").append(key).append("\":"), time);
  return *this;
}

Event& Event::add_local_id(std::int64_t id) {
  append_number(lines_.append(R"(,"id2":{"local":"0x)"), id);
  lines_ += "\"}";
  return *this;
}

void Event::end(const Args& args) {
  if (!args.json_.empty()) lines_.append(",\"args\":{").append(args.json_).append(1, '}');
  lines_ += '}';
}

}  // namespace halay::timeline
