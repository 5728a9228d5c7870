#pragma once

#include <array>
#include <functional>
#include <map>

#include "launcher/cli/options.h"
#include "launcher/output/chunk.h"

namespace halay::launcher {

/// Puts the ranks' output together, so that no two share a line. Rank 0 may redraw its line at any
/// rate; of the other ranks' redrawn lines, only every few seconds one is shown.
class Console {
 public:
  using Writer = std::function<void(Stream, std::string_view)>;

  /// With `one_file`, both streams go to the same place, as on a terminal.
  Console(OutputOptions output, bool one_file, Writer writer);

  void take(const Chunk& chunk, Duration now);

  /// From now on, the chunks of `source` are shown as those of `rank`. For an elastic job, whose
  /// chunks have a worker's number.
  void show_as(int source, int rank);

  int rank_of(int source) const;

  /// Shows what is left of a source that has ended, and drops it.
  void forget(int source);

  /// Shows the unfinished lines that have waited long enough.
  void tick(Duration now);

  /// Whole lines for the standard error, which are no rank's.
  void interject(std::string_view lines);

  /// Shows all that is left, and ends the lines.
  void finish();

 private:
  struct Line {
    int rank;
    Stream stream;
    std::string text{};               // What is not shown yet.
    std::optional<Duration> since{};  // When its first byte came.
    bool is_redrawn = false;
    bool starts_over = false;  // The text replaces what is shown.
    bool returned = false;     // The last byte was a carriage return.
  };

  void take_byte(Line& line, char byte, Duration now);
  void show(Line& line, bool ends);
  void end_open_line(Stream stream);
  const Line*& open_line(Stream stream) {
    return open_[!one_file_ && stream == Stream::Err ? 1 : 0];
  }
  std::string tag(int rank) const;
  void write(Stream stream, std::string_view bytes);
  void flush();

  OutputOptions options_;
  bool one_file_;
  Writer writer_;
  std::map<std::pair<int, Stream>, Line> lines_;
  std::map<int, int> ranks_;           // By source.
  std::array<const Line*, 2> open_{};  // In each file, the one that the cursor is in.
  Stream buffered_ = Stream::Out;
  std::string buffer_;
};

}  // namespace halay::launcher
