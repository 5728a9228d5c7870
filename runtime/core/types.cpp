#include <halay/traits.h>
#include <halay/types.h>

#include <array>

#include "support/text.h"

namespace halay {
namespace {

struct TypeFacts {
  std::string_view name;
  std::size_t size;
};

// In the order of DataType.
constexpr std::array<TypeFacts, 16> kTypes{{
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"bool", 1},
    {"complex32", 4},
    {"complex64", 8},
    {"complex128", 16},
}};

}  // namespace

std::size_t size_of(DataType dtype) {
  return kTypes.at(static_cast<std::size_t>(dtype)).size;
}

std::string_view name_of(DataType dtype) {
  return kTypes.at(static_cast<std::size_t>(dtype)).name;
}

std::string_view name_of(Collective collective) {
  return collective <= Collective::Join ? traits_of(collective).name : "";
}

std::string_view name_of(ReduceOp op) {
  switch (op) {
    case ReduceOp::Average: return "Average";
    case ReduceOp::Sum: return "Sum";
    case ReduceOp::Adasum: return "Adasum";
    case ReduceOp::Min: return "Min";
    case ReduceOp::Max: return "Max";
    case ReduceOp::Product: return "Product";
    case ReduceOp::BitAnd: return "BitAnd";
    case ReduceOp::BitOr: return "BitOr";
    case ReduceOp::BitXor: return "BitXor";
  }
  return {};
}

std::string_view name_of(DeviceKind device) {
  return device == DeviceKind::Cpu ? "cpu" : "cuda";
}

std::string format_op(Collective collective, std::string_view name, int process_set) {
  std::string text(name_of(collective));
  if (!name.empty() && collective != Collective::Join) text += ' ' + quote(name);
  return process_set == 0 ? text : concat(text, " of process set ", process_set);
}

}  // namespace halay
