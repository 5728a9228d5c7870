#include "torch_ops/elastic/record.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <halay/torch/collectives.h>

#include "support/text.h"
#include "torch_ops/ops/memory/spare_memory.h"
#include "torch_ops/optimizer/core/agreement.h"

namespace halay::detail {
namespace {

enum class TensorForm : std::uint8_t { Undefined, Repeated, Dense, Sparse };

std::uint64_t label_hash(std::string_view name, std::string_view fact, std::int64_t number) {
  return mix(mix(hash_of(name), hash_of(fact)), number);
}

std::uintptr_t address_of(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr());
}

void replace_held(at::Tensor& held, Holding holding, const at::Tensor& fresh) {
  if (holding == Holding::Registered) {
    held.set_data(fresh);
  } else {
    held = fresh;
  }
}

// Without strides, it is contiguous.
at::Tensor make_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype,
                       at::Device device) {
  const at::TensorOptions options = at::device(device).dtype(dtype);
  if (strides.empty()) return at::empty(sizes, options);
  if (device.is_cpu()) return empty_for_state(sizes, strides, dtype);
  return at::empty_strided(sizes, strides, options);
}

// Another rank's GPU has another number.
at::Device local_device(at::DeviceType type, const at::Tensor& tensor,
                        const at::Tensor& neighbour) {
  if (type == at::kCPU) return at::kCPU;
  if (tensor.defined() && tensor.is_cuda()) return tensor.device();
  if (neighbour.defined() && neighbour.is_cuda()) return neighbour.device();
  return device();
}

}  // namespace

std::int64_t RecordWalker::position_of(const at::Tensor& tensor) const {
  const auto found = positions_.find(tensor.unsafeGetTensorImpl());
  return found == positions_.end() ? -1 : found->second;
}

void RecordWalker::list(const at::Tensor& tensor) {
  positions_.emplace(tensor.unsafeGetTensorImpl(), std::ssize(listed_));
  listed_.push_back(tensor);
}

void RecordWalker::clear_list() {
  listed_.clear();
  positions_.clear();
}

void RecordWriter::clear() {
  record_.clear();
  clear_list();
}

void RecordWriter::label(std::string_view name, std::string_view fact, std::int64_t number) {
  if (!name.empty()) last_name_ = name;
  pass(label_hash(name, fact, number));
}

void RecordWriter::bytes(std::span<std::byte> bytes) {
  if (!bytes.empty()) record_.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
}

void RecordWriter::write_numbers(at::IntArrayRef numbers) {
  pass(numbers.size());
  for (const std::int64_t number : numbers) pass(number);
}

void RecordWriter::tensor(at::Tensor& tensor, Holding /*holding*/,
                          const at::Tensor& /*neighbour*/) {
  if (!tensor.defined()) {
    pass(TensorForm::Undefined);
    return;
  }
  const bool is_dense =
      tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized();
  if (!(is_dense || tensor.is_sparse()) || !(tensor.is_cpu() || tensor.is_cuda())) {
    throw Error(ErrorCode::InvalidArgument,
                concat("elastic::State: the tensor ", quote(last_name_),
                       " must be dense or sparse COO, not quantized, and on cpu or cuda"));
  }
  if (tensor.is_sparse()) {
    pass(TensorForm::Sparse);
    write_numbers(tensor.sizes());
    pass(tensor.is_coalesced());
    write_dense(tensor._indices());
    write_dense(tensor._values());
  } else if (const std::int64_t position = position_of(tensor); position >= 0) {
    pass(TensorForm::Repeated);
    pass(position);
  } else {
    pass(TensorForm::Dense);
    write_dense(tensor);
  }
}

void RecordWriter::write_dense(const at::Tensor& tensor) {
  pass(tensor.scalar_type());
  pass(tensor.device().type());
  pass(tensor.device().index());
  pass(address_of(tensor));
  write_numbers(tensor.sizes());
  write_numbers(tensor.is_non_overlapping_and_dense() ? tensor.strides() : at::IntArrayRef());
  list(tensor);
}

void RecordReader::label(std::string_view name, std::string_view fact, std::int64_t number) {
  const std::uint64_t own = label_hash(name, fact, number);
  if (pass(own) == own) return;
  throw Error(ErrorCode::InvalidUsage,
              concat("elastic::State: modules or parameters have been added or removed since the "
                     "last commit, which restore() cannot undo. It has noticed that at ",
                     quote(name.empty() ? fact : name)));
}

void RecordReader::bytes(std::span<std::byte> bytes) {
  TORCH_INTERNAL_ASSERT(bytes.size() <= rest_.size());
  rest_.copy(reinterpret_cast<char*>(bytes.data()), bytes.size());
  rest_.remove_prefix(bytes.size());
}

at::DimVector RecordReader::read_numbers() {
  at::DimVector numbers(pass(std::size_t{}));
  bytes(std::as_writable_bytes(std::span(numbers.data(), numbers.size())));
  return numbers;
}

void RecordReader::tensor(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour) {
  switch (pass(TensorForm{})) {
    case TensorForm::Undefined: tensor.reset(); break;
    case TensorForm::Dense: read_dense(tensor, holding, neighbour); break;
    case TensorForm::Sparse: read_sparse(tensor, holding, neighbour); break;
    case TensorForm::Repeated: {
      const at::Tensor& first = listed().at(pass(std::int64_t{}));
      if (!tensor.is_same(first)) replace_held(tensor, holding, first);
    }
  }
}

void RecordReader::read_sparse(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour) {
  const at::DimVector sizes = read_numbers();
  const bool is_coalesced = pass(false);
  const at::Tensor near = tensor.defined() ? tensor : neighbour;
  at::Tensor indices, values;
  read_dense(indices, Holding::Owned, near);
  read_dense(values, Holding::Owned, near);
  // It shares the memory of those two, which have yet to get their values.
  replace_held(tensor, holding,
               at::_sparse_coo_tensor_unsafe(indices, values, sizes,
                                             values.options().layout(at::kSparse), is_coalesced));
}

void RecordReader::read_dense(at::Tensor& tensor, Holding holding, const at::Tensor& neighbour) {
  const auto dtype = pass(at::ScalarType{});
  const auto type = pass(at::DeviceType{});
  const auto index = pass(at::DeviceIndex{});
  const auto address = pass(std::uintptr_t{});
  const at::DimVector sizes = read_numbers();
  const at::DimVector strides = read_numbers();
  const bool is_own = source_ == Source::ThisProcess;
  const at::Device device =
      is_own ? at::Device(type, index) : local_device(type, tensor, neighbour);

  bool fits = tensor.defined() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
              tensor.scalar_type() == dtype && tensor.device() == device &&
              tensor.sizes() == at::IntArrayRef(sizes) &&
              at::has_internal_overlap(tensor) != at::MemOverlap::Yes;
  if (fits && holding == Holding::Variable) {
    // It may have been assigned a slice of the data, or another variable.
    fits = position_of(tensor) < 0 && (!is_own || address_of(tensor) == address);
  }
  if (!fits) replace_held(tensor, holding, make_tensor(sizes, strides, dtype, device));
  list(tensor);
}

}  // namespace halay::detail
