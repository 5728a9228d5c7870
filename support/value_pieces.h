#pragma once

// How a value of halayrun's store travels: in pieces, since the messages between a rank, its
// supervisor and halayrun have a limit on their length.

#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/text.h"

namespace halay {

/// The most bytes of a value in one piece.
inline constexpr std::size_t kPieceBytes = std::size_t{16} << 10;

struct KeyAndValue {
  std::string key, value;
};

/// A piece is a line with the value's length, the piece's offset and `key`, and then the bytes.
inline std::vector<std::string> cut_into_pieces(const std::string& key, std::string_view value) {
  std::vector<std::string> pieces;
  for (std::size_t offset = 0; offset < value.size() || pieces.empty(); offset += kPieceBytes) {
    pieces.push_back(concat(value.size(), ' ', offset, ' ', key, '\n'));
    pieces.back() += value.substr(offset, kPieceBytes);
  }
  return pieces;
}

/// Puts one sender's pieces together again.
class PieceCollector {
 public:
  /// Returns the value that `piece` completes. It drops damaged pieces, and those of a value whose
  /// start went to another process.
  std::optional<KeyAndValue> take(std::string_view piece) {
    const std::size_t end = piece.find('\n');
    std::istringstream line(std::string(piece.substr(0, end)));
    std::size_t length = 0, offset = 0;
    std::string key;
    if (end == std::string::npos || !std::getline((line >> length >> offset).ignore(), key))
      return std::nullopt;
    if (offset == 0) unfinished_ = {key, ""};
    if (key != unfinished_.key || offset != unfinished_.value.size()) return std::nullopt;
    unfinished_.value += piece.substr(end + 1);
    if (unfinished_.value.size() != length) return std::nullopt;
    return std::exchange(unfinished_, {});
  }

 private:
  KeyAndValue unfinished_;
};

}  // namespace halay
