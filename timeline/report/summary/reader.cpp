#include "timeline/report/summary/reader.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <utility>

#include "support/text.h"

namespace halay::report {
namespace {

constexpr int kDeepestNesting = 64;
constexpr std::uint64_t kLargestEvent = std::uint64_t{8} << 20;
constexpr std::size_t kMostFields = 32, kMostValuesKept = 1024;
constexpr double kLargestNumber = 1e18;
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";

// A file that knows how far it has been read, and refuses to go far past the last mark.
class BoundedInput final : public std::streambuf {
 public:
  explicit BoundedInput(const std::string& path) : file_(std::fopen(path.c_str(), "rb")) {
    if (!file_) throw BadFile(std::strerror(errno));
    fill();
  }

  std::string_view buffered() const { return {eback(), egptr()}; }
  std::uint64_t position() const { return before_ + static_cast<std::uint64_t>(gptr() - eback()); }
  void mark() { mark_ = position(); }

  // A crash can leave zeros where data had yet to reach the disk.
  bool has_ended() const { return eback() == egptr() || (gptr() != eback() && gptr()[-1] == '\0'); }

 protected:
  int_type underflow() override {
    if (position() - mark_ > kLargestEvent) {
      throw BadFile(concat("what follows byte ", mark_, " is longer than the ", kLargestEvent >> 20,
                           " MiB that an event may have"));
    }
    return fill() ? traits_type::to_int_type(*gptr()) : traits_type::eof();
  }

 private:
  bool fill() {
    before_ = position();
    const std::size_t count = std::fread(buffer_.data(), 1, buffer_.size(), file_.get());
    if (std::ferror(file_.get()) != 0) throw BadFile(std::strerror(errno));
    setg(buffer_.data(), buffer_.data(), buffer_.data() + count);
    return count > 0;
  }

  struct Close {
    void operator()(std::FILE* file) const { static_cast<void>(std::fclose(file)); }
  };

  std::unique_ptr<std::FILE, Close> file_;
  std::vector<char> buffer_ = std::vector<char>(std::size_t{1} << 16);
  std::uint64_t before_ = 0, mark_ = 0;
};

void check_start(std::string_view start) {
  using namespace std::string_view_literals;
  if (start.starts_with("\x1f\x8b")) throw BadFile("it is compressed; unpack it with gunzip");
  if (start.starts_with("PK\x03\x04")) throw BadFile("it is a zip archive; unpack it first");
  for (const std::string_view wide :
       {"\xff\xfe"sv, "\xfe\xff"sv, "[\0"sv, "\0["sv, "{\0"sv, "\0{"sv}) {
    if (start.starts_with(wide)) throw BadFile("it is in UTF-16; save it as UTF-8");
  }
}

// Follows the parser's way through the file, and gathers each event's values.
class EventParser final : public nlohmann::json::json_sax_t {
 public:
  EventParser(BoundedInput& source, ReadResult& reading,
              const std::function<void(const TraceEvent&)>& take)
      : source_(source), reading_(reading), take_(take) {}

  bool has_list() const { return list_depth_ > 0; }

  bool null() override { return pass(); }
  bool boolean(bool /*value*/) override { return pass(); }
  bool binary(binary_t& /*value*/) override { return pass(); }
  bool number_integer(number_integer_t value) override { return add(static_cast<double>(value)); }
  bool number_unsigned(number_unsigned_t value) override { return add(static_cast<double>(value)); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }

  bool string(string_t& value) override {
    if (field_ != nullptr) field_->texts.push_back(value);
    return pass();
  }

  bool key(string_t& name) override {
    if (depth_ == 1) at_list_ = name == "traceEvents";
    field_ = nullptr;
    if (in_event_ && depth_ == list_depth_ + 1) {
      in_args_ = name == "args";
      field_ = event_.own.add(name);
    } else if (in_event_ && in_args_ && depth_ == list_depth_ + 2) {
      field_ = event_.args.add(name);
    } else if (in_event_ && depth_ == list_depth_ + 2 && name == "local") {
      field_ = event_.own.add(name);
    }
    return pass();
  }

  bool start_object(std::size_t /*size*/) override {
    if (in_list_ && depth_ == list_depth_) {
      in_event_ = true;
      event_.own.clear();
      event_.args.clear();
    }
    return descend();
  }

  bool end_object() override {
    field_ = nullptr;
    if (--depth_ != list_depth_ || !std::exchange(in_event_, false)) return pass();
    ++reading_.events;
    const std::string_view phase = event_.own.text("ph");
    if (phase == "b") ++open_spans_;
    if (phase == "e") --open_spans_;
    if (open_spans_ == 0) reading_.valid_end = source_.position();
    take_(event_);
    return pass();
  }

  bool start_array(std::size_t /*size*/) override {
    if (list_depth_ == 0 && (depth_ == 0 || (depth_ == 1 && at_list_))) {
      in_list_ = true;
      list_depth_ = depth_ + 1;
      reading_.wrapped = depth_ == 1;
    }
    return descend();
  }

  bool end_array() override {
    if (depth_-- == list_depth_) in_list_ = false;
    return pass();
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    return false;
  }

 private:
  bool pass() {
    if (!in_event_) source_.mark();
    return true;
  }

  bool add(double value) {
    if (field_ != nullptr) field_->numbers.push_back(std::clamp(value, 0.0, kLargestNumber));
    return pass();
  }

  bool descend() {
    if (++depth_ <= kDeepestNesting) return pass();
    throw BadFile(concat("it is nested more than ", kDeepestNesting, " levels deep, at byte ",
                         source_.position()));
  }

  BoundedInput& source_;
  ReadResult& reading_;
  const std::function<void(const TraceEvent&)>& take_;
  TraceEvent event_;
  Field* field_ = nullptr;
  int depth_ = 0, list_depth_ = 0;
  bool at_list_ = false, in_list_ = false, in_event_ = false, in_args_ = false;
  std::int64_t open_spans_ = 0;
};

}  // namespace

const Field* Fields::find(std::string_view key) const {
  for (std::size_t i = 0; i < used_; ++i) {
    if (fields_[i].key == key) return &fields_[i];
  }
  return nullptr;
}

double Fields::number(std::string_view key, double otherwise) const {
  const Field* field = find(key);
  return field != nullptr && !field->numbers.empty() ? field->numbers.front() : otherwise;
}

std::string_view Fields::text(std::string_view key) const {
  const Field* field = find(key);
  return field != nullptr && !field->texts.empty() ? field->texts.front() : std::string_view();
}

Field* Fields::add(std::string_view key) {
  if (used_ == kMostFields) return nullptr;
  if (used_ == fields_.size()) fields_.emplace_back();
  Field& field = fields_[used_++];
  if (field.numbers.capacity() + field.texts.capacity() > kMostValuesKept) field = {};
  field.key = key.substr(0, kMostValuesKept);
  field.numbers.clear();
  field.texts.clear();
  return &field;
}

ReadResult read_trace(const std::string& path, const std::function<void(const TraceEvent&)>& take) {
  BoundedInput source(path);
  check_start(source.buffered());
  ReadResult reading;
  if (source.buffered().starts_with(kByteOrderMark)) reading.valid_begin = kByteOrderMark.size();
  const bool is_blank =
      source.buffered().find_first_not_of(" \t\r\n", reading.valid_begin) == std::string_view::npos;
  EventParser parser(source, reading, take);
  std::istream in(&source);
  const bool parsed = nlohmann::json::sax_parse(in, &parser);
  reading.stopped_at = source.position();
  if (!parsed)
    reading.end = source.has_ended() ? ReadResult::End::Truncated : ReadResult::End::Damaged;
  if (reading.events > 0) return reading;
  if (parsed) {
    throw BadFile(parser.has_list() ? "it has no events"
                                    : "it is JSON, but no trace: it has no list of events");
  }
  if (reading.end == ReadResult::End::Damaged) {
    throw BadFile(concat("it is no trace: it stops being JSON at byte ", reading.stopped_at));
  }
  if (parser.has_list()) throw BadFile("it is truncated before its first event ends");
  throw BadFile(is_blank ? "it is empty" : "it is truncated before its first event");
}

void write_mended(const std::string& path, const ReadResult& reading, const std::string& target) {
  if (!std::filesystem::is_regular_file(path)) throw BadFile("only a plain file can be mended");
  std::ifstream in(path, std::ios::binary);
  std::ofstream out(target, std::ios::binary);
  in.seekg(static_cast<std::streamoff>(reading.valid_begin));
  std::vector<char> buffer(std::size_t{1} << 16);
  for (std::uint64_t left = reading.valid_end - reading.valid_begin; left > 0 && in && out;) {
    const auto count = static_cast<std::streamsize>(std::min<std::uint64_t>(left, buffer.size()));
    in.read(buffer.data(), count);
    out.write(buffer.data(), in.gcount());
    left -= static_cast<std::uint64_t>(count);
  }
  out << (reading.wrapped ? "\n]}\n" : "\n]\n");
  out.close();
  if (!out)
    throw std::runtime_error(concat("cannot write ", quote(target), ": ", std::strerror(errno)));
  if (!in) throw BadFile("it has changed while it was read");
}

}  // namespace halay::report
