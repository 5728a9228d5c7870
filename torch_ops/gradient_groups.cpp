#include "torch_ops/gradient_groups.h"

namespace halay::detail {

bool GradientGroups::can_take(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided &&
         tensor.is_non_overlapping_and_dense() && data_type_of(tensor.scalar_type());
}

void GradientGroups::add(Gradient& gradient) {
  error_.attempt([&] {
    const at::Tensor& like = gradient.like();
    const DataType dtype = *data_type_of(gradient.wire_type());
    auto group =
        std::ranges::find(open_, dtype, [](const Request& r) { return r.signature.dtype; });
    if (group == open_.end()) {
      group = open_.insert(group,
                           {.signature = Call(Collective::Allreduce, recipe_.reduction).signature});
      group->signature.dtype = dtype;
      group->signature.shape = {0};
    }
    std::int64_t& count = group->signature.shape.front();
    if ((count + like.numel()) * size_of(dtype) > runtime().settings().fusion_threshold) {
      submit(*group);
    }
    group->parts.push_back(gradient.as_part());
    count += like.numel();
  });
}

void GradientGroups::finish() {
  for (Request& group : open_) error_.attempt([&] { submit(group); });
  for (Work& work : submitted_) error_.attempt([&] { work.wait(); });
}

void GradientGroups::submit(Request& group) {
  if (group.parts.empty()) return;
  group.name = "optimizer.gradients." + std::to_string(submitted_.size()) + suffix_;
  submitted_.push_back(runtime().submit(group));
  group.parts.clear();
  group.signature.shape.front() = 0;
}

}  // namespace halay::detail
