#include "runtime/negotiation/validation.h"

#include <halay/error.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/common/text.h"

namespace halay {
namespace {

std::string shape_problem(const Signature& signature) {
  if (signature.shape.size() > kMaxDimensions) {
    return concat("a tensor may have at most ", kMaxDimensions, " dimensions");
  }
  auto bytes = static_cast<std::int64_t>(size_of(signature.dtype));
  for (const std::int64_t extent : signature.shape) {
    if (extent < 0) return concat("the extent ", extent, " is negative");
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) {
      return concat("the shape ", format_shape(signature.shape), " has 2^63 bytes or more");
    }
  }
  return {};
}

std::string reduction_problem(const Signature& s) {
  if (name_of(s.op).empty()) return concat(static_cast<int>(s.op), " is no reduction op");
  if (!std::isfinite(s.prescale) || !std::isfinite(s.postscale)) {
    return "prescale and postscale must be finite";
  }
  const bool complex = s.dtype >= DataType::Complex32;
  if ((complex && (s.op == Min || s.op == Max)) || (s.dtype == DataType::Bool && s.op == Average) ||
      (s.dtype == DataType::Complex32 && s.op == Product)) {
    return concat(name_of(s.op), " is not defined for ", name_of(s.dtype),
                  "; choose another op or convert the tensor");
  }
  if (s.dtype == DataType::Bool && (s.prescale != 1 || s.postscale != 1)) {
    return "a bool tensor cannot be scaled";
  }
  return {};
}

std::string problem(const Signature& signature, int world_size) {
  if (signature.dtype > DataType::Complex128) return "the data type is unknown";
  if (signature.process_set != 0) return concat("there is no process set ", signature.process_set);
  if (std::string text = shape_problem(signature); !text.empty()) return text;
  switch (signature.collective) {
    case Collective::Allreduce: return reduction_problem(signature);
    case Collective::Broadcast:
      if (signature.root >= 0 && signature.root < world_size) return {};
      return concat("the root is ", signature.root, ", but ranks go from 0 to ", world_size - 1);
    case Collective::Allgather:
      if (!signature.shape.empty()) return {};
      return "a scalar has no first dimension to join along; use unsqueeze(0)";
    case Collective::Barrier: return {};
  }
  return "the collective is unknown";
}

struct Aspect {
  std::string_view label;
  std::string (*show)(const Signature&);
};

constexpr std::array<Aspect, 9> kAspects{{
    {"collective", [](const Signature& s) { return std::string(name_of(s.collective)); }},
    {"dtype", [](const Signature& s) { return std::string(name_of(s.dtype)); }},
    {"shape", [](const Signature& s) { return format_shape(s.shape); }},
    {"op", [](const Signature& s) { return std::string(name_of(s.op)); }},
    {"prescale", [](const Signature& s) { return format_number(s.prescale); }},
    {"postscale", [](const Signature& s) { return format_number(s.postscale); }},
    {"root", [](const Signature& s) { return std::to_string(s.root); }},
    {"device", [](const Signature& s) { return std::string(name_of(s.device)); }},
    {"process set", [](const Signature& s) { return std::to_string(s.process_set); }},
}};

// "rank 2 has shape [128], ranks 0-1 have [256]", or nothing if all agree on this aspect.
std::string describe_aspect(const Aspect& aspect, const std::vector<Variant>& variants) {
  using Group = std::pair<std::string, std::vector<int>>;
  std::vector<Group> groups;
  for (const Variant& variant : variants) {
    const std::string value = aspect.show(variant.signature);
    auto group = std::ranges::find(groups, value, &Group::first);
    if (group == groups.end()) group = groups.insert(group, {value, {}});
    group->second.insert(group->second.end(), variant.ranks.begin(), variant.ranks.end());
  }
  if (groups.size() < 2) return {};
  // The odd ones out come first.
  std::ranges::sort(groups, {}, [](const Group& group) {
    return std::pair(group.second.size(), std::ranges::min(group.second));
  });
  constexpr std::size_t kMostGroups = 8;
  std::string text;
  for (std::size_t i = 0; i < std::min(groups.size(), kMostGroups); ++i) {
    const auto& [value, ranks] = groups[i];
    text += concat(i > 0 ? ", " : "", format_ranks(ranks), ranks.size() == 1 ? " has " : " have ",
                   i == 0 ? concat(aspect.label, ' ') : "", value);
  }
  return groups.size() > kMostGroups ? text + ", ..." : text;
}

}  // namespace

void check_request(std::string_view name, const Signature& signature, int world_size) {
  if (name.size() > kMaxNameBytes) {
    throw Error(ErrorCode::InvalidArgument,
                concat(format_op(signature.collective, name.substr(0, 40)), "...: the name has ",
                       name.size(), " bytes, and the limit is ", kMaxNameBytes));
  }
  if (const std::string text = problem(signature, world_size); !text.empty()) {
    throw Error(ErrorCode::InvalidArgument,
                concat(format_op(signature.collective, name), ": ", text));
  }
}

std::size_t byte_count(DataType dtype, std::span<const std::int64_t> shape) {
  std::size_t bytes = size_of(dtype);
  for (const std::int64_t extent : shape) bytes *= static_cast<std::size_t>(extent);
  return bytes;
}

void make_canonical(Signature& signature) {
  const Signature defaults;
  if (signature.collective != Collective::Allreduce) {
    signature.op = defaults.op;
    signature.prescale = defaults.prescale;
    signature.postscale = defaults.postscale;
  }
  if (signature.collective != Collective::Broadcast) signature.root = defaults.root;
  if (signature.collective == Collective::Allgather) signature.shape.front() = -1;
  if (signature.collective == Collective::Barrier) {
    signature.dtype = defaults.dtype;
    signature.device = defaults.device;
  }
}

std::string describe_mismatch(std::string_view name, std::vector<Variant> variants) {
  std::ranges::sort(variants, {}, [](const Variant& v) { return std::ranges::min(v.ranks); });
  std::string differences;
  for (const Aspect& aspect : kAspects) {
    const std::string text = describe_aspect(aspect, variants);
    if (text.empty()) continue;
    differences += (differences.empty() ? "" : "; ") + text;
    if (&aspect == kAspects.data()) break;  // Different collectives have nothing else to compare.
  }
  return concat(format_op(variants.front().signature.collective, name), ": ", differences);
}

}  // namespace halay
