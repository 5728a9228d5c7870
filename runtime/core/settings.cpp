#include <halay/error.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <functional>
#include <optional>

#include "runtime/core/settings_table.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay {
namespace {

struct Field {
  std::string name;
  std::string expected;
  std::function<bool(Settings&, const std::string&)> parse;
  std::function<std::string(const Settings&)> show;
};

std::string tidy(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return {};
  std::string out = text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
  for (char& c : out) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return out;
}

template <typename T>
std::optional<T> parse_number(const std::string& text, T low, T high) {
  const std::string digits = tidy(text);
  const char* end = digits.data() + digits.size();
  T value{};
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error == std::errc{} && stop == end && value >= low && value <= high) return value;
  return std::nullopt;
}

Field text(std::string name, std::string Settings::* member) {
  return {std::move(name), "text",
          [=](Settings& settings, const std::string& value) {
            settings.*member = value;
            return true;
          },
          [=](const Settings& settings) { return settings.*member; }};
}

Field count(std::string name, std::size_t Settings::* member, std::size_t low, std::size_t high) {
  return {std::move(name), concat("a whole number from ", low, " to ", high),
          [=](Settings& settings, const std::string& value) {
            const auto number = parse_number(value, low, high);
            if (number) settings.*member = *number;
            return number.has_value();
          },
          [=](const Settings& settings) { return std::to_string(settings.*member); }};
}

Field seconds(std::string name, std::chrono::duration<double> Settings::* member) {
  return {std::move(name), "a number of seconds from 0 to 1000000000",
          [=](Settings& settings, const std::string& value) {
            const auto number = parse_number(value, 0.0, 1e9);
            if (number) settings.*member = std::chrono::duration<double>(*number);
            return number.has_value();
          },
          [=](const Settings& settings) { return format_number((settings.*member).count()); }};
}

template <typename T>
Field choice(std::string name, T Settings::* member,
             const std::vector<std::pair<std::string, T>>& words) {
  std::string expected;
  for (const auto& word : words) expected += (expected.empty() ? "one of " : ", ") + word.first;
  return {std::move(name), expected,
          [=](Settings& settings, const std::string& value) {
            const auto found =
                std::ranges::find(words, tidy(value), &std::pair<std::string, T>::first);
            if (found != words.end()) settings.*member = found->second;
            return found != words.end();
          },
          [=](const Settings& settings) {
            const auto found =
                std::ranges::find(words, settings.*member, &std::pair<std::string, T>::second);
            return found == words.end() ? std::string() : found->first;
          }};
}

constexpr std::size_t kTebibyte = std::size_t{1} << 40;

std::vector<Field> shared_fields() {
  return {
      text("TIMELINE", &Settings::timeline),
      count("TIMELINE_MAX_BYTES", &Settings::timeline_max_bytes, kLeastTimelineBytes,
            kMostTimelineBytes),
      count("FUSION_THRESHOLD", &Settings::fusion_threshold, 0, kTebibyte),
      count("CHUNK_BYTES", &Settings::chunk_bytes, 0, std::size_t{64} << 20),
      count("CACHE_CAPACITY", &Settings::cache_capacity, 0, std::size_t{1} << 24),
      choice("CPU_OPERATIONS", &Settings::cpu_operations,
             {{"shm", CpuOperations::Shm}, {"mpi", CpuOperations::Mpi}}),
      seconds("STALL_CHECK_TIME_SECONDS", &Settings::stall_check_time),
      seconds("STALL_SHUTDOWN_TIME_SECONDS", &Settings::stall_shutdown_time),
      choice("STALL_CHECK_DISABLE", &Settings::stall_check_disable,
             {{"0", false}, {"1", true}, {"false", false}, {"true", true}}),
      seconds("LOST_HOST_TIME_SECONDS", &Settings::lost_host_time),
      choice("GPU_OPERATIONS", &Settings::gpu_operations,
             {{"auto", GpuOperations::Auto},
              {"nccl", GpuOperations::Nccl},
              {"host", GpuOperations::Host},
              {"mpi", GpuOperations::Host}}),
  };
}

std::vector<Field> all_fields() {
  std::vector<Field> fields = shared_fields();
  fields.push_back(text("HOST_ID", &Settings::host_id));
  fields.push_back(choice("SIMD", &Settings::simd,
                          {{"auto", Simd::Auto},
                           {"baseline", Simd::Baseline},
                           {"avx2", Simd::Avx2},
                           {"avx512", Simd::Avx512}}));
  fields.push_back(choice("LOG_LEVEL", &Settings::log_level,
                          {{"info", LogLevel::Info},
                           {"warning", LogLevel::Warning},
                           {"error", LogLevel::Error},
                           {"trace", LogLevel::Info},
                           {"debug", LogLevel::Info},
                           {"fatal", LogLevel::Error}}));
  return fields;
}

void assign(Settings& settings, const Field& field, const std::string& variable,
            const std::string& value) {
  if (field.parse(settings, value)) return;
  throw Error(ErrorCode::InvalidSetting,
              concat(variable, " is ", quote(value), ", but must be ", field.expected));
}

template <typename Lookup>
Settings settings_in(const Lookup& value_of) {
  Settings settings;
  for (const Field& field : all_fields()) {
    for (const char* prefix : {"HALAY_", "HOROVOD_"}) {
      const std::string name = prefix + field.name;
      const std::string value = value_of(name.c_str());
      if (value.empty()) continue;
      assign(settings, field, name, value);
      break;
    }
  }
  // Horovod's word for "no file yet".
  if (settings.timeline == "DYNAMIC") settings.timeline.clear();
  return settings;
}

}  // namespace

Settings Settings::from_environment() {
  Variables now = environment();
  return settings_in([&](const char* name) { return now[name]; });
}

Settings settings_at_start() {
  return settings_in(variable);
}

std::string mpi_library_setting() {
  return variable("HALAY_MPI_LIBRARY");
}

std::string ucx_library_setting() {
  return variable("HALAY_UCX_LIBRARY");
}

void check_settings(const Settings& settings) {
  Settings scratch;
  for (const Field& field : all_fields()) {
    assign(scratch, field, "HALAY_" + field.name, field.show(settings));
  }
}

void check_setting(std::string_view name, const std::string& value, const std::string& source) {
  Settings scratch;
  for (const Field& field : all_fields()) {
    if (field.name == name) assign(scratch, field, source, value);
  }
}

std::vector<std::pair<std::string, std::string>> shared_settings(const Settings& settings) {
  std::vector<std::pair<std::string, std::string>> values;
  for (const Field& field : shared_fields()) {
    values.emplace_back("HALAY_" + field.name, field.show(settings));
  }
  return values;
}

}  // namespace halay
