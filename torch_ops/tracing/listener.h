#pragma once

#include <ATen/record_function.h>

#include <atomic>

#include "timeline/record/stages.h"

namespace halay::detail {

/// A callback for one of LibTorch's scopes. It costs time, so it is there only while it is wanted.
class Listener {
 public:
  using Context = std::unique_ptr<at::ObserverContext>;
  using OnStart = Context (*)(const at::RecordFunction&);
  using OnEnd = void (*)(const at::RecordFunction&, at::ObserverContext*);

  constexpr Listener(at::RecordScope scope, OnStart on_start, OnEnd on_end = nullptr) noexcept
      : scope_(scope), on_start_(on_start), on_end_(on_end) {}

  void listen(bool wanted) {
    if (!wanted) {
      if (const at::CallbackHandle handle = handle_.exchange(0)) at::removeCallback(handle);
    } else if (handle_ == 0) {
      handle_ =
          at::addGlobalCallback(at::RecordFunctionCallback(on_start_, on_end_).scopes({scope_}));
    }
  }

  /// A timeline may end in an exit handler, when LibTorch is gone. So listeners leave by
  /// themselves: each callback asks this first.
  bool is_still_wanted() {
    if (timeline::records_stages()) return true;
    listen(false);
    return false;
  }

 private:
  at::RecordScope scope_;
  OnStart on_start_;
  OnEnd on_end_;
  std::atomic<at::CallbackHandle> handle_ = 0;
};

}  // namespace halay::detail
