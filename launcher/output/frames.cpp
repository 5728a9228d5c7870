#include "launcher/output/frames.h"

#include <algorithm>

#include "support/text.h"

namespace halay::launcher {
namespace {

// A frame is kStart, the rank, the stream's letter, escaped bytes, padding and a newline.
constexpr std::size_t kFrameBytes = 128;
constexpr char kStart = '\x1e', kPadding = '\x1f';

std::optional<Chunk> read_frame(std::string_view line) {
  if (line.size() != kFrameBytes || line.front() != kStart) return std::nullopt;
  const std::size_t letter = line.find_first_not_of("0123456789", 1);
  const std::optional<int> rank = whole_number(line.substr(1, letter - 1));
  const auto stream = static_cast<Stream>(line[letter]);
  if (!rank || (stream != Stream::Out && stream != Stream::Err && stream != Stream::Reports))
    return std::nullopt;
  const std::string_view rest = line.substr(letter + 1);
  return Chunk{*rank, stream,
               unescape(rest.substr(0, std::min(rest.find(kPadding), rest.size() - 1)))};
}

}  // namespace

std::string make_report(int rank, const StringList& report) {
  return make_frames(rank, Stream::Reports, pack(report) + '\n');
}

std::string make_frames(int rank, Stream stream, std::string_view bytes) {
  const std::string header = kStart + std::to_string(rank) + static_cast<char>(stream);
  std::string frames;
  while (!bytes.empty()) {
    const std::size_t end = frames.size() + kFrameBytes - 1;
    for (frames += header; !bytes.empty() && frames.size() + 3 <= end; bytes.remove_prefix(1)) {
      const char byte = bytes.front();
      if (static_cast<unsigned char>(byte) < ' ' || byte == '%') {
        frames += escape(byte);
      } else {
        frames += byte;
      }
    }
    frames.resize(end, kPadding);
    frames += '\n';
  }
  return frames;
}

std::vector<Chunk> FrameReader::take(std::string_view bytes) {
  rest_ += bytes;
  std::vector<Chunk> chunks;
  const auto add = [&](Chunk chunk) {
    if (chunk.bytes.empty()) return;
    if (chunks.empty() || chunks.back().rank != chunk.rank ||
        chunks.back().stream != chunk.stream) {
      chunks.push_back(std::move(chunk));
    } else {
      chunks.back().bytes += chunk.bytes;
    }
  };
  std::string_view rest = rest_;
  while (!rest.empty()) {
    const std::size_t newline = rest.find('\n');
    const std::string_view line =
        rest.substr(0, newline == std::string::npos ? newline : newline + 1);
    // A frame may follow text that has no newline yet.
    const std::size_t start = std::min(line.rfind(kStart), line.size());
    add({Chunk::kMpirun, Stream::Err, std::string(line.substr(0, start))});
    rest.remove_prefix(start);
    const std::string_view frame = line.substr(start);
    if (newline == std::string::npos && frame.size() < kFrameBytes) break;
    add(read_frame(frame).value_or(Chunk{Chunk::kMpirun, Stream::Err, std::string(frame)}));
    rest.remove_prefix(frame.size());
  }
  rest_.erase(0, rest_.size() - rest.size());
  return chunks;
}

}  // namespace halay::launcher
