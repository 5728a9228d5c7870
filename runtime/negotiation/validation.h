#pragma once

#include <halay/types.h>

#include <string>
#include <vector>

#include "runtime/core/group.h"
#include "runtime/core/tree.h"

namespace halay {

inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr std::size_t kMaxDimensions = 64;

/// What one rank can tell by itself. Throws InvalidArgument for a request that makes no sense.
void check_request(std::string_view name, const Signature& signature, const Group& members);

/// Makes it the signature that ranks compare: fields that its collective ignores are reset, and the
/// first dimension is -1 where any will do.
void make_canonical(Signature& signature);

/// One description of a tensor, and the ranks that gave it.
struct Variant {
  Signature signature;
  std::vector<int> ranks;
};

/// Says in which fields two or more variants differ, and who has what.
std::string describe_mismatch(std::string_view key, std::vector<Variant> variants,
                              const Tree& tree);

}  // namespace halay
