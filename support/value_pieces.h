#pragma once

// How a value of halayrun's store travels: in pieces, since the messages between a rank, its
// supervisor and halayrun have a limit on their length.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halay {

/// The most bytes of a value in one piece.
inline constexpr std::size_t kPieceBytes = std::size_t{16} << 10;

struct KeyAndValue {
  std::string key, value;
};

/// `key` is one line of text.
std::vector<std::string> cut_into_pieces(const std::string& key, std::string_view value);

/// Puts one sender's pieces together again.
class PieceCollector {
 public:
  /// Returns the value that `piece` completes. It drops damaged pieces, and those of a value whose
  /// start went to another process.
  std::optional<KeyAndValue> take(std::string_view piece);

 private:
  KeyAndValue unfinished_;
};

}  // namespace halay
