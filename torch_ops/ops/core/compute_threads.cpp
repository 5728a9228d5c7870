// Lends LibTorch's intra-op threads to the runtime.

#include "torch_ops/ops/core/compute_threads.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <halay/hooks.h>

namespace halay {

// at::parallel_for is a template, which runs serially unless its caller is built with OpenMP, and
// this library could then get another OpenMP runtime than LibTorch's. An iterator calls LibTorch's
// own instance of it. Each byte of the tensor stands for a task.
void run_on_intra_op_threads(int tasks, const std::function<void(int)>& task) {
  const at::TensorBase bytes = at::detail::empty_cpu({tasks}, at::kByte);
  const auto* const first = static_cast<const char*>(bytes.const_data_ptr());
  at::TensorIteratorConfig().add_const_input(bytes).build().for_each(
      [&](char** data, const std::int64_t* /*strides*/, std::int64_t count, std::int64_t /*rows*/) {
        for (std::int64_t i = 0; i < count; ++i) task(static_cast<int>(data[0] - first + i));
      },
      /*grain_size=*/1);
}

namespace {

int count_intra_op_threads() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

constexpr ComputeThreads kIntraOpThreads{count_intra_op_threads, run_on_intra_op_threads};

[[maybe_unused]] const bool has_compute_threads = []() noexcept {
  set_compute_threads(&kIntraOpThreads);
  return true;
}();

}  // namespace
}  // namespace halay
