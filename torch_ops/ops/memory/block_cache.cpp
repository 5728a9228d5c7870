#include "torch_ops/ops/memory/block_cache.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <system_error>
#include <thread>

#include "support/thread.h"

namespace halay::detail {

BlockCache& BlockCache::get() {
  static auto* const instance = new BlockCache;  // Never destroyed: tensors may be static.
  return *instance;
}

// The child of a fork has no thread that would free what is kept.
BlockCache::BlockCache() : free_(c10::GetDefaultCPUAllocator()->raw_deleter()) {
  pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                 [] {
                   BlockCache& cache = get();
                   while (!cache.kept_.empty()) cache.free_oldest();
                   cache.has_thread_ = false;
                   cache.mutex_.unlock();
                 });
}

void* BlockCache::take(std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  for (auto kept = kept_.rbegin(); kept != kept_.rend(); ++kept) {
    if (kept->bytes < bytes || kept->bytes > bytes + bytes / 4) continue;
    void* const block = kept->block;
    in_use_.emplace(block, kept->bytes);
    kept_bytes_ -= kept->bytes;
    kept_.erase(std::next(kept).base());
    return block;
  }
  return nullptr;
}

void BlockCache::adopt(void* block, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  in_use_.emplace(block, bytes);
  has_adopted_ = true;
}

void BlockCache::release(void* block) {
  if (has_adopted_) {
    const std::scoped_lock lock(mutex_);
    if (const auto used = in_use_.extract(block); used && used.mapped() <= kMostBytes) {
      keep(block, used.mapped());
      return;
    }
  }
  free_(block);
}

void BlockCache::keep(void* block, std::size_t bytes) {
  kept_.push_back({block, bytes, Clock::now()});
  kept_bytes_ += bytes;
  while (kept_bytes_ > kMostBytes) free_oldest();
  if (has_thread_) return;
  try {
    std::thread([this] { free_when_idle(); }).detach();
    has_thread_ = true;
  } catch (const std::system_error&) {
    free_oldest();  // A deleter must not throw.
  }
}

void BlockCache::free_oldest() {
  free_(kept_.front().block);
  kept_bytes_ -= kept_.front().bytes;
  kept_.pop_front();
}

void BlockCache::free_when_idle() {
  enter_background_thread("halay-results");
  std::unique_lock lock(mutex_);
  while (!kept_.empty()) {
    const Clock::time_point due = kept_.front().since + kLongestIdle;
    if (Clock::now() >= due) {
      free_oldest();
      continue;
    }
    lock.unlock();
    std::this_thread::sleep_until(due);
    lock.lock();
  }
  has_thread_ = false;
}

}  // namespace halay::detail
