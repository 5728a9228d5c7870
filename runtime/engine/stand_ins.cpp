#include "runtime/engine/stand_ins.h"

#include <halay/traits.h>

#include <bit>
#include <cstring>
#include <limits>

#include "runtime/collectives/rules.h"
#include "runtime/core/process.h"

namespace halay {
namespace {

// The bits of a real number, or of a complex one's real part, which comes first.
std::uint64_t identity_bits(DataType dtype, ReduceOp op) {
  if (op == ReduceOp::BitAnd) return dtype == DataType::Bool ? 1 : ~std::uint64_t{0};
  if (op != Min && op != Max && op != Product) return 0;
  const auto by_op = [op]<typename T>(T product, T min, T max) {
    if (op == Product) return product;
    return op == Min ? min : max;
  };
  const double infinity = std::numeric_limits<double>::infinity();
  const double value = by_op(1.0, infinity, -infinity);
  const std::uint64_t sign = std::uint64_t{1} << ((8 * size_of(dtype) - 1) % 64);
  switch (dtype) {
    case DataType::Float16: return by_op(0x3c00, 0x7c00, 0xfc00);
    case DataType::BFloat16: return std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> 16;
    case DataType::Float32:
    case DataType::Complex64: return std::bit_cast<std::uint32_t>(static_cast<float>(value));
    case DataType::Float64:
    case DataType::Complex128: return std::bit_cast<std::uint64_t>(value);
    case DataType::Int8:
    case DataType::Int16:
    case DataType::Int32:
    case DataType::Int64: return by_op(std::uint64_t{1}, sign - 1, sign);
    case DataType::Bool: return op == Max ? 0 : 1;
    default: return by_op(std::uint64_t{1}, ~std::uint64_t{0}, std::uint64_t{0});
  }
}

std::shared_ptr<std::byte> allocate_on_cpu(std::size_t bytes, std::span<const std::byte> element) {
  bytes = std::max(bytes, element.size());
  const std::shared_ptr<std::byte> memory(static_cast<std::byte*>(operator new(bytes)),
                                          [](std::byte* used) { operator delete(used); });
  std::ranges::copy(element, memory.get());
  for (std::size_t filled = element.size(); filled < bytes; filled *= 2) {
    std::memcpy(memory.get() + filled, memory.get(), std::min(filled, bytes - filled));
  }
  return memory;
}

}  // namespace

Operation& StandIns::make() {
  // They end about in the order in which they were made.
  while (!operations_.empty() && operations_.front().holds == 0) operations_.pop_front();
  Operation& operation = operations_.emplace_back();
  operation.holds = Operation::kIncomplete | Operation::kUnretired;
  return operation;
}

void StandIns::equip(Operation& operation) const {
  const Signature& s = operation.signature;
  const Traits& traits = traits_of(s.collective);
  if (!traits.has_tensors()) return;
  if (s.device == DeviceKind::Cuda && gpu_ == nullptr) {
    throw Error(ErrorCode::Aborted,
                "other ranks have GPU tensors, but Halay was built without CUDA");
  }
  auto held = std::make_shared<std::vector<std::shared_ptr<std::byte>>>();
  operation.owner = held;
  operation.others.resize(s.group.size());
  for (std::size_t i = 0; i < tensor_count(s); ++i) {
    const TensorView tensor = tensor_of(s, i);
    const auto allocate = [=, this, &operation](std::size_t bytes) {
      const Signature& signature = operation.signature;
      const std::array<std::uint64_t, 2> bits{identity_bits(tensor.dtype, signature.op), 0};
      const auto element = std::as_bytes(std::span(bits)).first(size_of(tensor.dtype));
      if (signature.device == DeviceKind::Cpu) {
        return held->emplace_back(allocate_on_cpu(bytes, element)).get();
      }
      held->push_back(gpu_->allocate(bytes, element, local_rank_, operation.ready));
      exit_before_cuda();
      return held->back().get();
    };
    TensorBuffers& memory = operation.buffers(i);
    if (traits.uneven) {
      memory.allocate = allocate;
      continue;
    }
    memory.bytes = tensor.bytes();
    memory.input = memory.output = allocate(memory.bytes);
    const std::size_t output_bytes =
        rules_of(s.collective).output_bytes(tensor, *operation.members);
    if (output_bytes != memory.bytes) memory.output = allocate(output_bytes);
  }
}

}  // namespace halay
