#include "torch_ops/optimizer/replicas/weight_sample.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "torch_ops/ops/core/launch.h"
#include "torch_ops/optimizer/core/agreement.h"

namespace halay::detail {
namespace {

// In a model of up to 512 parameters, each is sampled within 64 steps.
constexpr std::size_t kMaxParts = 8, kRoundsForAll = 64;

}  // namespace

bool is_comparable(const at::Tensor& parameter) {
  return has_memory(parameter) && parameter.numel() > 0 && data_type_of(parameter.scalar_type()) &&
         (parameter.is_cpu() || parameter.is_cuda()) && !parameter.is_conj();
}

// The values are consecutive along the longest dimension.
at::Tensor sample_values(const at::Tensor& parameter, std::uint64_t seed) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const auto real = parameter.is_complex()
                        ? c10::MaybeOwned<at::Tensor>::owned(at::view_as_real(parameter))
                        : c10::MaybeOwned<at::Tensor>::borrowed(parameter);
  const at::IntArrayRef sizes = real->sizes(), strides = real->strides();
  if (sizes.empty()) return real->as_strided({1}, {1});
  const std::size_t longest = std::ranges::max_element(sizes) - sizes.begin();
  const std::int64_t length = std::min(sizes[longest], WeightSample::kMaxValues);
  std::int64_t offset = real->storage_offset();
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    seed = mix(mix(seed, i), 0);
    const std::int64_t index = static_cast<std::int64_t>(seed >> 16) % sizes[i];
    offset +=
        strides[i] * (i == longest ? std::min(index / length * length, sizes[i] - length) : index);
  }
  return real->as_strided({length}, {strides[longest]}, offset);
}

WeightSample::~WeightSample() {
  // An event's destructor selects the thread's device, and gives it a context.
  if (copied_) c10::impl::VirtualGuardImpl(at::kCUDA).uncheckedSetDevice(on_gpu_.device());
}

at::Tensor WeightSample::values_of(const Parameter& parameter, std::uint64_t round) const {
  const at::Tensor &value = parameter.value(), &gradient = parameter.gradient();
  if (of_ == Of::Weights) return sample_values(value, round);
  const bool fits = gradient.defined() && is_comparable(gradient) &&
                    gradient.sizes() == value.sizes() &&
                    gradient.is_complex() == value.is_complex();
  return fits ? sample_values(gradient, round) : at::zeros_like(sample_values(value, round));
}

void WeightSample::take(std::span<const Parameter> parameters, std::uint64_t round) {
  constexpr auto kCapacity = static_cast<std::int64_t>(kMaxParts * kMaxValues);
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  parts_.clear();
  from_gpu_ = false;
  const std::size_t count =
      std::min((parameters.size() + kRoundsForAll - 1) / kRoundsForAll, kMaxParts);
  for (std::size_t i = 0; i < count; ++i) {
    // Far apart, since neighbours tend to be in one group, or frozen together.
    const std::size_t position = (round + i * parameters.size() / count) % parameters.size();
    const at::Tensor& parameter = parameters[position].value();
    if (!is_comparable(parameter)) continue;
    if (is_capturing(parameter.device())) return;
    if (parameter.is_cuda() && !on_gpu_.defined()) {
      on_gpu_ = at::empty({kCapacity}, at::device(parameter.device()).dtype(at::kDouble));
      pinned_ = at::empty({kCapacity}, at::dtype(at::kDouble).pinned_memory(true));
      copied_.emplace(at::kCUDA);
    }
    if (!on_cpu_.defined()) on_cpu_ = at::empty({kCapacity}, at::kDouble);
    const at::Tensor values = values_of(parameters[position], round);
    const auto place_in = [&](const at::Tensor& room) {
      return room.as_strided(values.sizes(), {1}, static_cast<std::int64_t>(i) * kMaxValues);
    };
    parts_.push_back({position, place_in(parameter.is_cuda() ? pinned_ : on_cpu_)});
    if (parameter.is_cuda()) {
      place_in(on_gpu_).copy_(values);
      from_gpu_ = true;
    } else {
      parts_.back().values.copy_(values);
    }
  }
  if (from_gpu_) {
    pinned_.copy_(on_gpu_, /*non_blocking=*/true);
    copied_->record(current_torch_stream(on_gpu_.device()));
  }
  is_taken_ = true;
}

bool WeightSample::is_ready() const {
  return is_taken_ && (!from_gpu_ || copied_->query());
}

std::uint64_t WeightSample::hash() const {
  std::uint64_t hash = 0;
  for (const auto& [position, values] : parts_) {
    for (const double value : std::span(values.const_data_ptr<double>(), values.numel())) {
      hash = mix(hash, std::bit_cast<std::uint64_t>(value));
    }
  }
  return hash;
}

}  // namespace halay::detail
