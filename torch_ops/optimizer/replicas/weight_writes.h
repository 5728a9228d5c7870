#pragma once

#include "torch_ops/ops/core/call.h"
#include "torch_ops/optimizer/core/agreement.h"
#include "torch_ops/optimizer/watch/parameter_list.h"
#include "torch_ops/optimizer/watch/used_gradient.h"

namespace halay::detail {

/// Notices that something other than the update has written to weights, such as the loading of a
/// checkpoint. A write through `.data` leaves no trace.
class WeightWrites {
 public:
  void note_update(std::span<const Parameter> parameters) {
    entries_.resize(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) entries_[i].mark = mark_of(parameters[i]);
    ++updates_;
  }

  struct Found {
    bool is_written = false;
    bool is_unusual = false;  ///< A write that the loop repeats, such as a clamp, soon is not.
  };

  /// Since the last call of either function.
  Found take(std::span<const Parameter> parameters) {
    Found found;
    for (std::size_t i = 0; i < std::min(entries_.size(), parameters.size()); ++i) {
      Entry& entry = entries_[i];
      const std::uint64_t mark = mark_of(parameters[i]);
      if (std::exchange(entry.mark, mark) == mark) continue;
      if (updates_ - std::exchange(entry.written_at, updates_) > kLongestPeriod) entry.streak = 0;
      found.is_written = true;
      found.is_unusual |= entry.streak++ < kUnusualWrites;
    }
    return found;
  }

 private:
  static constexpr std::int64_t kLongestPeriod = 64, kUnusualWrites = 4;

  struct Entry {
    std::uint64_t mark = 0;
    std::int64_t written_at = 0, streak = 0;
  };

  static std::uint64_t mark_of(const Parameter& parameter) {
    const at::Tensor& value = parameter.value();
    const void* const memory = has_memory(value) ? value.const_data_ptr() : nullptr;
    return mix(version_of(value), std::bit_cast<std::uintptr_t>(memory));
  }

  std::vector<Entry> entries_;  // By position.
  std::int64_t updates_ = 0;
};

}  // namespace halay::detail
