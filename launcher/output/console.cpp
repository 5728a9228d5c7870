#include "launcher/output/console.h"

#include <ctime>
#include <utility>

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kLongestHeld = std::size_t{1} << 20;

// How long an unfinished line waits for its end before it is shown.
Duration hold_time(int rank, bool is_redrawn) {
  if (rank == 0) return 250ms;
  return is_redrawn ? 5s : 1s;
}

}  // namespace

Console::Console(OutputOptions output, bool one_file, Writer writer)
    : options_(std::move(output)), one_file_(one_file), writer_(std::move(writer)) {}

void Console::take(const Chunk& chunk, Duration now) {
  const Line empty{rank_of(chunk.rank), chunk.stream};
  Line& line = lines_.try_emplace({chunk.rank, chunk.stream}, empty).first->second;
  for (const char byte : chunk.bytes) take_byte(line, byte, now);
  if (line.rank == 0 && line.is_redrawn && !line.text.empty()) show(line, false);
  flush();
}

void Console::take_byte(Line& line, char byte, Duration now) {
  const bool had_returned = std::exchange(line.returned, byte == '\r' && options_.tags);
  if (line.returned) return;
  if (byte == '\n') {
    show(line, true);
    return;
  }
  if (had_returned) {
    if (line.rank == 0 && !line.text.empty()) show(line, false);
    line.text.clear();
    line.is_redrawn = true;
    line.starts_over = true;
  }
  if (!line.since) line.since = now;
  line.text += byte;
  if (line.text.size() >= kLongestHeld) show(line, false);
}

void Console::show_as(int source, int rank) {
  ranks_[source] = rank;
  for (const Stream stream : {Stream::Out, Stream::Err}) {
    if (const auto line = lines_.find({source, stream}); line != lines_.end())
      line->second.rank = rank;
  }
}

int Console::rank_of(int source) const {
  const auto known = ranks_.find(source);
  return known == ranks_.end() ? source : known->second;
}

void Console::forget(int source) {
  for (const Stream stream : {Stream::Out, Stream::Err}) {
    const auto entry = lines_.find({source, stream});
    if (entry == lines_.end()) continue;
    Line& line = entry->second;
    if (!line.text.empty()) show(line, false);
    if (open_line(stream) == &line) end_open_line(stream);
    lines_.erase(entry);
  }
  ranks_.erase(source);
  flush();
}

void Console::tick(Duration now) {
  for (auto& [key, line] : lines_) {
    if (line.since && now - *line.since >= hold_time(line.rank, line.is_redrawn)) show(line, false);
  }
  flush();
}

void Console::interject(std::string_view lines) {
  end_open_line(Stream::Err);
  write(Stream::Err, lines);
  flush();
}

void Console::finish() {
  for (auto& [key, line] : lines_) {
    if (!line.text.empty()) show(line, false);
  }
  if (options_.tags) {
    end_open_line(Stream::Out);
    end_open_line(Stream::Err);
  }
  flush();
}

void Console::show(Line& line, bool ends) {
  const Line*& open = open_line(line.stream);
  if (open != &line) {
    // Another rank's output has already ended this redrawn line, so its newline is dropped.
    if (options_.tags && line.text.empty() && std::exchange(line.is_redrawn, false)) return;
    if (options_.tags) end_open_line(line.stream);
    write(line.stream, tag(line.rank));
  } else if (line.starts_over) {
    write(line.stream, '\r' + tag(line.rank));
  }
  write(line.stream, line.text);
  if (ends) write(line.stream, "\n");
  open = ends ? nullptr : &line;
  line.text.clear();
  line.since.reset();
  line.starts_over = false;
  line.is_redrawn &= !ends;
}

void Console::end_open_line(Stream stream) {
  if (const Line* line = std::exchange(open_line(stream), nullptr)) write(line->stream, "\n");
}

std::string Console::tag(int rank) const {
  std::array<char, 32> stamp{};
  if (std::tm local{}; options_.timestamps) {
    const std::time_t now = std::time(nullptr);
    static_cast<void>(
        std::strftime(stamp.data(), stamp.size(), "%F %T ", localtime_r(&now, &local)));
  }
  return stamp.data() + (options_.tags ? '[' + std::to_string(rank) + "] " : "");
}

void Console::write(Stream stream, std::string_view bytes) {
  if (stream != buffered_) flush();
  buffered_ = stream;
  buffer_ += bytes;
}

void Console::flush() {
  if (!buffer_.empty()) writer_(buffered_, std::exchange(buffer_, {}));
}

}  // namespace halay::launcher
