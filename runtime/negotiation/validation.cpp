#include "runtime/negotiation/validation.h"

#include <halay/error.h>
#include <halay/traits.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/core/key.h"
#include "support/attributes.h"
#include "support/text.h"

namespace halay {
namespace {

std::string shape_problem(const TensorView& tensor) {
  if (tensor.shape.size() > kMaxDimensions) {
    return concat("a tensor may have at most ", kMaxDimensions, " dimensions");
  }
  auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const std::int64_t extent : tensor.shape) {
    if (extent < 0) return concat("the extent ", extent, " is negative");
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) {
      return concat("the shape ", format_shape(tensor.shape), " has 2^63 bytes or more");
    }
  }
  return {};
}

std::string reduction_problem(const Signature& s, DataType dtype) {
  if (name_of(s.op).empty()) return concat(static_cast<int>(s.op), " is no reduction op");
  if (!std::isfinite(s.prescale) || !std::isfinite(s.postscale)) {
    return "prescale and postscale must be finite";
  }
  if (s.op == Adasum && s.collective != Collective::Allreduce) return "only allreduce has Adasum";
  const bool bitwise = s.op >= ReduceOp::BitAnd;
  if (bitwise && (s.prescale != 1 || s.postscale != 1)) return "a bitwise op cannot be scaled";
  const bool complex = dtype >= DataType::Complex32;
  if ((complex && (s.op == Min || s.op == Max)) || (dtype == DataType::Bool && s.op == Average) ||
      (dtype == DataType::Complex32 && s.op == Product) ||
      (dtype > DataType::Float64 && s.op == Adasum) ||
      (bitwise && (complex || dtype <= DataType::Float64))) {
    return concat(name_of(s.op), " is not defined for ", name_of(dtype),
                  "; choose another op or convert the tensor");
  }
  if (dtype == DataType::Bool && (s.prescale != 1 || s.postscale != 1)) {
    return "a bool tensor cannot be scaled";
  }
  return {};
}

std::string tensor_problem(const Signature& signature, const TensorView& tensor) {
  const Traits& traits = traits_of(signature.collective);
  if (tensor.dtype > DataType::Complex128) return "the data type is unknown";
  if (std::string text = shape_problem(tensor); !text.empty()) return text;
  if (traits.by_rows && tensor.shape.empty()) {
    return "a scalar has no first dimension to join or split along; use unsqueeze(0)";
  }
  return traits.reduces ? reduction_problem(signature, tensor.dtype) : "";
}

std::string problem(const Signature& signature, const Group& members) {
  if (signature.collective > Collective::Join) return "the collective is unknown";
  const Traits& traits = traits_of(signature.collective);
  if (members.own < 0)
    return concat("this rank is not among the set's ", format_ranks(members.ranks));
  if (signature.collective == Collective::Join && members.id != 0) return "only all ranks can join";
  if (traits.rooted && members.position_of(signature.root) < 0) {
    return concat("the root is ", signature.root, ", which is not among ",
                  format_ranks(members.ranks));
  }
  const bool is_from_any =
      signature.collective == Collective::Receive && signature.root == kAnyRank;
  if (traits.paired && signature.device != DeviceKind::Cpu) return "its buffer must be on the CPU";
  if (traits.paired && members.id != 0) return "only the global process set has it";
  if (traits.paired && !is_from_any && members.position_of(signature.root) < 0) {
    return concat("the peer is ", signature.root, ", which is not among ",
                  format_ranks(members.ranks));
  }
  if (signature.group.empty()) return tensor_problem(signature, tensor_of(signature, 0));
  if (!traits.has_tensors() || traits.paired || signature.collective == Collective::Alltoall ||
      signature.collective == Collective::AlltoallBlocks || !signature.counts.empty()) {
    return "it has no grouped form";
  }
  for (std::size_t i = 0; i < tensor_count(signature); ++i) {
    const std::string text = tensor_problem(signature, tensor_of(signature, i));
    if (!text.empty()) return concat("tensor ", i, " of the group: ", text);
  }
  return {};
}

struct Aspect {
  std::string_view label;
  std::string (*show)(const Signature&, std::size_t tensor);
};

template <auto Field>
std::string show_field(const Signature& signature, std::size_t /*tensor*/) {
  if constexpr (std::is_enum_v<std::remove_cvref_t<decltype(signature.*Field)>>) {
    return std::string(name_of(signature.*Field));
  } else {
    return format_number(signature.*Field);
  }
}

// If ranks differ in one of these, they have nothing else to compare.
constexpr std::array<Aspect, 2> kKinds{{
    {"collective", show_field<&Signature::collective>},
    {"group size", [](const Signature& s, std::size_t) { return concat(tensor_count(s)); }},
}};

constexpr std::array<Aspect, 2> kTensorAspects{{
    {"dtype",
     [](const Signature& s, std::size_t i) {
       return s.stands_for.empty() ? std::string(name_of(tensor_of(s, i).dtype)) : s.stands_for;
     }},
    {"shape",
     [](const Signature& s, std::size_t i) { return format_shape(tensor_of(s, i).shape); }},
}};

constexpr std::array<Aspect, 7> kOptions{{
    {"op", show_field<&Signature::op>},
    {"prescale", show_field<&Signature::prescale>},
    {"postscale", show_field<&Signature::postscale>},
    {"root", show_field<&Signature::root>},
    {"device", show_field<&Signature::device>},
    {"block sizes",
     [](const Signature& s, std::size_t) {
       return s.counts.empty() ? "all alike" : format_shape(s.counts);
     }},
    {"unfused", [](const Signature& s, std::size_t) { return concat(std::boolalpha, s.unfused); }},
}};

std::string describe_aspects(std::span<const Aspect> aspects, const std::vector<Variant>& variants,
                             std::size_t tensor = 0) {
  std::string differences;
  for (const Aspect& aspect : aspects) {
    std::vector<Opinion> opinions;
    opinions.reserve(variants.size());
    for (const Variant& variant : variants) {
      opinions.push_back({aspect.show(variant.signature, tensor), variant.ranks});
    }
    const std::string text = describe_disagreement(aspect.label, opinions);
    if (!text.empty()) differences += (differences.empty() ? "" : "; ") + text;
  }
  return differences;
}

std::string describe_differences(const std::vector<Variant>& variants) {
  const Signature& first = variants.front().signature;
  for (const Aspect& kind : kKinds) {
    if (std::string text = describe_aspects({&kind, 1}, variants); !text.empty()) return text;
  }
  std::string text;
  for (std::size_t i = 0; i < tensor_count(first) && text.empty(); ++i) {
    text = describe_aspects(kTensorAspects, variants, i);
    if (!text.empty() && !first.group.empty()) text = concat("tensor ", i, " of the group: ", text);
  }
  const std::string options = describe_aspects(kOptions, variants);
  return concat(text, text.empty() || options.empty() ? "" : "; ", options);
}

// Each variant has the origin of only one of its ranks.
std::string describe_origins(const std::vector<Variant>& variants) {
  const auto place_of = [](const Variant& variant) { return variant.signature.origin.place; };
  if (std::ranges::count(variants, place_of(variants.front()), place_of) == std::ssize(variants))
    return {};
  std::string text;
  for (const Variant& variant : variants) {
    const auto& [place, rank] = variant.signature.origin;
    if (place.empty()) continue;
    text += text.empty() ? concat('.', kNewLine, "Rank ", rank, " is at ", quote(place))
                         : concat(", rank ", rank, " at ", quote(place));
  }
  return text + '.';
}

}  // namespace

HALAY_FLATTEN void check_request(std::string_view name, const Signature& signature,
                                 const Group& members) {
  const auto label = [&](std::string_view shown) {
    return format_op(signature.collective, key_of(members.id, shown));
  };
  if (name.size() > kMaxNameBytes) {
    throw Error(ErrorCode::InvalidArgument,
                concat(label(name.substr(0, 40)), "...: the name has ", name.size(),
                       " bytes, and the limit is ", kMaxNameBytes));
  }
  if (const std::string text = problem(signature, members); !text.empty()) {
    throw Error(
        ErrorCode::InvalidArgument,
        concat(label(signature.origin.place.empty() ? name : signature.origin.place), ": ", text));
  }
}

void make_canonical(Signature& signature) {
  const Signature defaults;
  const Traits& traits = traits_of(signature.collective);
  if (!traits.reduces) {
    signature.op = defaults.op;
    signature.prescale = defaults.prescale;
    signature.postscale = defaults.postscale;
  }
  if (signature.collective == Collective::AlltoallBlocks) signature.shape.assign(1, -1);
  if (!traits.rooted && !traits.paired) signature.root = defaults.root;
  if (traits.uneven) {
    signature.shape.front() = -1;
    for (TensorType& tensor : signature.group) tensor.shape.front() = -1;
  }
  if (!traits.has_tensors()) {
    signature.dtype = defaults.dtype;
    signature.device = defaults.device;
  }
}

std::string describe_mismatch(std::string_view key, std::vector<Variant> variants,
                              const Tree& tree) {
  for (auto& [signature, ranks] : variants) {
    ranks = tree.in_job(std::move(ranks));
    if (traits_of(signature.collective).rooted) signature.root = tree.in_job(signature.root);
  }
  std::ranges::sort(variants, {}, [](const Variant& v) { return std::ranges::min(v.ranks); });
  return concat(format_op(key, variants.front().signature), ": ", describe_differences(variants),
                describe_origins(variants));
}

}  // namespace halay
