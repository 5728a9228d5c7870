#include "support/value_pieces.h"

#include <sstream>
#include <utility>

#include "support/text.h"

namespace halay {

// A piece is a line with the value's length, the piece's offset and the key, and then the bytes.
std::vector<std::string> cut_into_pieces(const std::string& key, std::string_view value) {
  std::vector<std::string> pieces;
  for (std::size_t offset = 0; offset < value.size() || pieces.empty(); offset += kPieceBytes) {
    pieces.push_back(concat(value.size(), ' ', offset, ' ', key, '\n'));
    pieces.back() += value.substr(offset, kPieceBytes);
  }
  return pieces;
}

std::optional<KeyAndValue> PieceCollector::take(std::string_view piece) {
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

}  // namespace halay
