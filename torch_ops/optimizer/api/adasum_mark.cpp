#include "torch_ops/optimizer/api/adasum_mark.h"

#include <map>
#include <mutex>

namespace halay::detail {

AdasumMark adasum_mark_of(const torch::optim::Optimizer& optimizer) {
  static std::mutex mutex;
  static std::map<const void*, AdasumMark::weak_type> marks;
  const std::scoped_lock lock(mutex);
  std::erase_if(marks, [](const auto& entry) { return entry.second.expired(); });
  AdasumMark mark = marks[&optimizer].lock();
  if (!mark) {
    mark = std::make_shared<std::atomic<bool>>(false);
    marks[&optimizer] = mark;
  }
  return mark;
}

}  // namespace halay::detail
