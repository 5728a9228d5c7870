#pragma once

#include <halay/types.h>

#include <span>
#include <string>
#include <vector>

namespace halay {

inline constexpr std::size_t kMaxNameBytes = 4096;
inline constexpr std::size_t kMaxDimensions = 64;

/// What one rank can tell by itself. Throws InvalidArgument for a request that makes no sense.
void check_request(std::string_view name, const Signature& signature, int world_size);

/// The bytes of a tensor that has passed check_request().
std::size_t byte_count(DataType dtype, std::span<const std::int64_t> shape);
inline std::size_t byte_count(const Signature& signature) {
  return byte_count(signature.dtype, signature.shape);
}

/// Makes it the signature that ranks compare: fields that its collective ignores are reset, and the
/// first dimension of an allgather is -1, for any.
void make_canonical(Signature& signature);

/// One description of a tensor, and the ranks that gave it.
struct Variant {
  Signature signature;
  std::vector<int> ranks;
};

/// Says in which fields two or more variants differ, and who has what.
std::string describe_mismatch(std::string_view name, std::vector<Variant> variants);

}  // namespace halay
