#pragma once

// The list of ranks that init_among takes.

#include <halay/error.h>

#include <algorithm>
#include <string>
#include <vector>

#include "support/text.h"

namespace halay {

/// Throws InvalidArgument unless `ranks` is empty, or suits rank `own` in a job of `size`.
inline void check_rank_list(std::vector<int> ranks, int own, int size) {
  if (ranks.empty()) return;
  std::ranges::sort(ranks);
  if (ranks.front() >= 0 && ranks.back() < size &&
      std::ranges::adjacent_find(ranks) == ranks.end() && std::ranges::binary_search(ranks, own)) {
    return;
  }
  throw Error(ErrorCode::InvalidArgument,
              concat("init_among: the list must have ranks below ", size,
                     ", each once, and among them the caller's, ", own));
}

/// "{2, 0, 1}"
inline std::string format_rank_list(const std::vector<int>& ranks) {
  std::string text;
  for (const int rank : ranks) text += concat(text.empty() ? "" : ", ", rank);
  return concat('{', text, '}');
}

}  // namespace halay
