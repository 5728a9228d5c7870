#include "timeline/recorder.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

namespace halay::timeline {
namespace {

constexpr int kDeviceThreads = 10'000'000;  // Where their ids start.

void append_number(std::string& out, std::int64_t value) {
  std::array<char, 24> digits{};
  out.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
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

void Args::add_key(std::string_view key) {
  json_.append(json_.empty() ? "\"" : ",\"").append(key).append("\":");
}

Recorder::Recorder(int rank, std::string_view host, Time origin, std::size_t max_bytes)
    : origin_(origin), max_bytes_(max_bytes) {
  // Both count from 1 and are unique across ranks, since Perfetto gives 0 a meaning of its own.
  const std::string id = std::to_string(rank + 1);
  ids_ = ",\"pid\":" + id + ",\"tid\":" + id;
  device_ids_ = ",\"pid\":" + id + ",\"tid\":" + std::to_string(kDeviceThreads + rank + 1);
  const auto metadata = [this](std::string_view name, const Args& args) {
    open('M', name);
    close(args);
  };
  metadata("process_name", Args().add("name", "rank " + std::to_string(rank)).add("host", host));
  metadata("process_sort_index", Args().add("sort_index", rank));
  metadata("thread_name", Args().add("name", "engine"));
}

void Recorder::slice(const Interval& interval, const Args& args) {
  add_slice(ids_, "engine", interval, args);
}

void Recorder::name_device(std::string_view name) {
  open('M', "thread_name", device_ids_);
  close(Args().add("name", name));
}

void Recorder::device_slice(const Interval& interval, const Args& args) {
  add_slice(device_ids_, "gpu", interval, args);
}

void Recorder::add_slice(std::string_view ids, std::string_view category, const Interval& interval,
                         const Args& args) {
  if (!has_room()) return;
  open('X', interval.name, ids);
  lines_.append(R"(,"cat":")").append(category).append(1, '"');
  add_time(",\"ts\":", interval.begin - origin_);
  add_time(",\"dur\":", interval.end - interval.begin);
  close(args);
}

void Recorder::span(std::string_view category, const Interval& interval, const Args& args,
                    std::initializer_list<Interval> phases) {
  if (!has_room()) return;
  ++spans_;
  add_async('b', category, interval.name, interval.begin, args);
  for (const Interval& phase : phases) {
    if (phase.end <= phase.begin) continue;
    add_async('b', category, phase.name, phase.begin, {});
    add_async('e', category, phase.name, phase.end, {});
  }
  add_async('e', category, interval.name, interval.end, {});
}

std::uint64_t Recorder::note_dropped(Time now) {
  if (dropped_ == 0) return 0;
  open('i', "EVENTS_DROPPED");
  lines_ += R"(,"s":"p")";
  add_time(",\"ts\":", now - origin_);
  close(Args().add("count", static_cast<std::int64_t>(dropped_)));
  return dropped_;
}

std::string Recorder::take() {
  taken_bytes_ += lines_.size();
  return std::exchange(lines_, {});
}

bool Recorder::has_room() {
  if (taken_bytes_ + lines_.size() < max_bytes_) return true;
  ++dropped_;
  return false;
}

void Recorder::open(char phase, std::string_view name, std::string_view ids) {
  lines_.append(",\n{\"ph\":\"").append(1, phase).append(R"(","name":)");
  append_string(lines_, name);
  lines_ += ids;
}

// Microseconds with three decimals, from whole nanoseconds, so that nested spans stay nested.
void Recorder::add_time(std::string_view key, std::chrono::nanoseconds time) {
  const std::int64_t nanoseconds = std::max<std::int64_t>(time.count(), 0);
  lines_ += key;
  append_number(lines_, nanoseconds / 1000);
  append_number(lines_, 1000 + nanoseconds % 1000);
  lines_[lines_.size() - 4] = '.';
}

void Recorder::add_async(char phase, std::string_view category, std::string_view name, Time time,
                         const Args& args) {
  open(phase, name);
  // A local id keeps the span under its rank; a plain one would be matched across processes.
  lines_.append(R"(,"cat":")").append(category).append(R"(","id2":{"local":"0x)");
  append_number(lines_, static_cast<std::int64_t>(spans_));
  lines_ += "\"}";
  add_time(",\"ts\":", time - origin_);
  close(args);
}

void Recorder::close(const Args& args) {
  if (!args.json_.empty()) lines_.append(",\"args\":{").append(args.json_).append(1, '}');
  lines_ += '}';
}

}  // namespace halay::timeline
