#pragma once

#include "torch_ops/elastic/record.h"

namespace halay::detail {

/// One copy of a state, on the devices of its tensors. Copies on a GPU use the current stream.
class Snapshot {
 public:
  /// Allocates only where the state has grown, or its tensors have changed their shapes.
  void save(const Walk& walk);

  /// There must have been a save().
  void restore(const Walk& walk);

  /// Waits for all streams of the GPUs that the copy is on.
  void wait_for_devices() const;

 private:
  // Copies that one kernel can make together.
  struct GpuCopies {
    at::Device device;
    at::ScalarType dtype;
    std::vector<at::Tensor> to{}, from{};
  };

  void copy_all(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from);
  GpuCopies& copies_like(const at::Tensor& tensor);

  std::string record_;
  std::vector<at::Tensor> tensors_;

  // Empty between calls, and members so that they keep their memory.
  RecordWriter writer_;
  std::vector<GpuCopies> gpu_copies_;
};

}  // namespace halay::detail
