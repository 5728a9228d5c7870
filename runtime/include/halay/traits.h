#pragma once

// What sets the collectives apart, for the code that treats them alike otherwise.

#include <halay/types.h>

#include <array>
#include <span>

namespace halay {

struct Traits {
  std::string_view name;
  std::string_view negotiation;  ///< In the timeline,
  std::string_view activity;     ///< as is this, after the back end's name. Empty without tensors.
  bool reduces = false;          ///< It has an op and scales.
  bool rooted = false;
  bool by_rows = false;  ///< It joins or splits along the first dimension,
  bool uneven = false;   ///< in which ranks may differ, so the result's size is negotiated.
  bool in_blocks = false;
  bool paired = false;  ///< It is a send or a receive.

  bool has_tensors() const { return !activity.empty(); }
};

/// In the order of Collective.
inline constexpr std::array<Traits, 16> kTraits{{
    {"allreduce", "NEGOTIATE_ALLREDUCE", "_ALLREDUCE", /*reduces=*/true},
    {"broadcast", "NEGOTIATE_BROADCAST", "_BCAST", false, /*rooted=*/true},
    {"allgather", "NEGOTIATE_ALLGATHER", "_ALLGATHER", false, false, true, true},
    {"barrier", "NEGOTIATE_BARRIER", ""},
    {"alltoall", "NEGOTIATE_ALLTOALL", "_ALLTOALL", false, false, true, true},
    {"reducescatter", "NEGOTIATE_REDUCESCATTER", "_REDUCESCATTER", true, false, /*by_rows=*/true},
    {"broadcast_object", "NEGOTIATE_BROADCAST", "_BCAST", false, true, true, true},
    {"reduce", "NEGOTIATE_REDUCE", "_REDUCE", /*reduces=*/true, /*rooted=*/true},
    {.name = "allgather",
     .negotiation = "NEGOTIATE_ALLGATHER",
     .activity = "_ALLGATHER",
     .in_blocks = true},
    {.name = "alltoall",
     .negotiation = "NEGOTIATE_ALLTOALL",
     .activity = "_ALLTOALL",
     .in_blocks = true},
    {.name = "reducescatter",
     .negotiation = "NEGOTIATE_REDUCESCATTER",
     .activity = "_REDUCESCATTER",
     .reduces = true,
     .in_blocks = true},
    {.name = "gather",
     .negotiation = "NEGOTIATE_GATHER",
     .activity = "_GATHER",
     .rooted = true,
     .in_blocks = true},
    {.name = "scatter",
     .negotiation = "NEGOTIATE_SCATTER",
     .activity = "_SCATTER",
     .rooted = true,
     .in_blocks = true},
    {.name = "send", .negotiation = "NEGOTIATE_SEND", .activity = "_SEND", .paired = true},
    {.name = "receive", .negotiation = "NEGOTIATE_RECEIVE", .activity = "_RECEIVE", .paired = true},
    {"join", "JOIN", ""},
}};

inline const Traits& traits_of(Collective collective) {
  return kTraits[static_cast<std::size_t>(collective)];
}

/// Whether a Reduce among so many ranks needs an output on all, in which it leaves any values.
/// Beyond two ranks it runs as an allreduce, so that not all bytes cross the root's link.
inline bool reduce_needs_scratch(int members) {
  return members > 2;
}

/// One of an op's tensors.
struct TensorView {
  DataType dtype;
  std::span<const std::int64_t> shape;

  /// For a tensor that has passed check_request(), and whose first dimension is known.
  std::size_t bytes() const {
    std::size_t total = size_of(dtype);
    for (const std::int64_t extent : shape) total *= static_cast<std::size_t>(extent);
    return total;
  }
  std::size_t row_bytes() const { return TensorView{dtype, shape.subspan(1)}.bytes(); }
};

inline std::size_t tensor_count(const Signature& signature) {
  return 1 + signature.group.size();
}

inline TensorView tensor_of(const Signature& signature, std::size_t index) {
  if (index == 0) return {signature.dtype, signature.shape};
  return {signature.group[index - 1].dtype, signature.group[index - 1].shape};
}

}  // namespace halay
