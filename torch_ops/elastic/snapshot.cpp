#include "torch_ops/elastic/snapshot.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include <cstring>

#include "torch_ops/ops/memory/spare_memory.h"

namespace halay::detail {
namespace {

// From this size on, LibTorch's threads are worth the call of an op.
constexpr std::size_t kBytesForThreads = 256 << 10;

bool can_hold_copy(const at::Tensor& copy, const at::Tensor& tensor) {
  return copy.defined() && copy.scalar_type() == tensor.scalar_type() &&
         copy.device() == tensor.device() && copy.sizes() == tensor.sizes();
}

at::Tensor room_for_copy(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.is_non_overlapping_and_dense()) return at::empty_like(tensor);
  return empty_for_state(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

void copy_on_cpu(const at::Tensor& to, const at::Tensor& from) {
  const bool has_same_bytes = to.strides() == from.strides() && to.is_non_overlapping_and_dense() &&
                              to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  if (has_same_bytes && (to.nbytes() < kBytesForThreads || at::get_num_threads() == 1)) {
    std::memcpy(to.mutable_data_ptr(), from.const_data_ptr(), to.nbytes());
  } else {
    to.copy_(from);
  }
}

}  // namespace

void Snapshot::save(const Walk& walk) {
  const auto let_go = c10::make_scope_exit([this] { writer_.clear(); });
  walk(writer_);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const std::vector<at::Tensor>& live = writer_.listed();
  tensors_.resize(live.size());
  for (std::size_t i = 0; i < live.size(); ++i) {
    if (can_hold_copy(tensors_[i], live[i])) continue;
    tensors_[i].reset();
    tensors_[i] = room_for_copy(live[i]);
  }
  copy_all(tensors_, live);
  record_ = writer_.record();
}

void Snapshot::restore(const Walk& walk) {
  RecordReader reader(record_, RecordReader::Source::ThisProcess);
  walk(reader);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  copy_all(reader.listed(), tensors_);
  // So that a backward pass through an older graph fails.
  for (const at::Tensor& tensor : reader.listed()) {
    if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  }
}

void Snapshot::wait_for_devices() const {
  for (const GpuCopies& copies : gpu_copies_) {
    c10::impl::VirtualGuardImpl(copies.device.type()).synchronizeDevice(copies.device.index());
  }
}

Snapshot::GpuCopies& Snapshot::copies_like(const at::Tensor& tensor) {
  for (GpuCopies& copies : gpu_copies_) {
    if (copies.device == tensor.device() && copies.dtype == tensor.scalar_type()) return copies;
  }
  return gpu_copies_.emplace_back(GpuCopies{tensor.device(), tensor.scalar_type()});
}

void Snapshot::copy_all(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
  const auto let_go = c10::make_scope_exit([this] {
    for (GpuCopies& copies : gpu_copies_) {
      copies.to.clear();
      copies.from.clear();
    }
  });
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to[i].numel() == 0) continue;
    if (to[i].is_cpu()) {
      copy_on_cpu(to[i], from[i]);
      continue;
    }
    GpuCopies& copies = copies_like(to[i]);
    // One pair with different strides would cost each of the others a kernel of its own.
    if (to[i].strides() != from[i].strides()) {
      to[i].copy_(from[i]);
      continue;
    }
    copies.to.push_back(to[i]);
    copies.from.push_back(from[i]);
  }
  for (const GpuCopies& copies : gpu_copies_) {
    if (!copies.to.empty()) at::_foreach_copy_(copies.to, copies.from);
  }
}

}  // namespace halay::detail
