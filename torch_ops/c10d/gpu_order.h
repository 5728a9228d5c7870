#pragma once

#include "torch_ops/c10d/op.h"

namespace halay::dist {

/// NCCL's kernels wait for each other across ranks, so those of different groups must run in one
/// order on all ranks. As with torch's own NCCL back end, that is the order of the calls. Within a
/// group, the runtime keeps it. Thread-safe.
class GpuOrder {
 public:
  static GpuOrder& get() {
    static auto* const instance = new GpuOrder;  // Never destroyed: groups may be static.
    return *instance;
  }

  /// Blocks until the ops of other groups are on the device. Returns what the next op must follow
  /// there.
  std::shared_ptr<Fence> await_other_groups(const Runtime* group) {
    std::unique_lock lock(mutex_);
    const std::vector<std::shared_ptr<Op>> launching =
        group == last_group_ ? std::vector<std::shared_ptr<Op>>() : launching_;
    lock.unlock();
    for (const auto& op : launching) op->work().await();
    lock.lock();
    forget_launched();
    return end_;
  }

  void add(const Runtime* group, std::shared_ptr<Op> op) {
    const std::scoped_lock lock(mutex_);
    last_group_ = group;
    launching_.push_back(std::move(op));
  }

 private:
  // An op that has failed, or is empty, has no end on the device.
  void forget_launched() {
    auto op = launching_.begin();
    for (; op != launching_.end() && (*op)->work().is_complete(); ++op) {
      if (std::shared_ptr<Fence> end = (*op)->work().end_on_device()) end_ = std::move(end);
    }
    launching_.erase(launching_.begin(), op);
  }

  std::mutex mutex_;  // Guards the rest.
  const Runtime* last_group_ = nullptr;
  std::vector<std::shared_ptr<Op>> launching_;
  std::shared_ptr<Fence> end_;  // Of the last op that is on the device.
};

}  // namespace halay::dist
