#pragma once

// Memory and streams on a GPU, real or emulated. A build without CUDA has no GPU, and all but
// find_gpu() then throw.

#include <cstddef>
#include <memory>

namespace halay::test {

/// Chooses this rank's GPU. Call it before any thread starts. False if there is none.
bool find_gpu();

/// Its index. Unless the tests' own calls need it, they leave the thread's device as it is, so that
/// they hide no mistake of the product's.
int gpu_index();
void select_gpu();

/// A stream that is ordered with no other, not even the default stream. It is never destroyed.
void* make_stream();

/// The one that the tests' buffers are made, filled and freed on.
void* test_stream();

/// In the order of test_stream(), since an allgather allocates while NCCL's kernels may be waiting
/// for it. Every byte is `fill`.
std::shared_ptr<std::byte> allocate_on_gpu(std::size_t bytes, std::byte fill);

/// Only download() waits for the stream.
void upload(std::byte* to, const void* from, std::size_t bytes, void* stream = test_stream());
void download(void* to, const std::byte* from, std::size_t bytes, void* stream = test_stream());
void copy_on_gpu(std::byte* to, const std::byte* from, std::size_t bytes, void* stream);

/// Holds back what is queued on a stream after it. Lest a test hang, it gives way after 20 s.
class Gate {
 public:
  explicit Gate(void* stream);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate() { open(); }

  /// False if it had given way, because the host waited for the stream.
  bool open();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace halay::test
