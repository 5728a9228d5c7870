// Takes the place of gpu.cpp in a build without CUDA.

#include <stdexcept>

#include "tests/support/gpu.h"

namespace halay::test {
namespace {

[[noreturn]] void refuse() {
  throw std::logic_error("this build has no CUDA");
}

}  // namespace

bool find_gpu() {
  return false;
}
int gpu_index() {
  refuse();
}
void select_gpu() {
  refuse();
}
void* test_stream() {
  refuse();
}
std::shared_ptr<std::byte> allocate_on_gpu(std::size_t /*bytes*/, std::byte /*fill*/) {
  refuse();
}
void upload(std::byte* /*to*/, const void* /*from*/, std::size_t /*bytes*/, void* /*stream*/) {
  refuse();
}
void download(void* /*to*/, const std::byte* /*from*/, std::size_t /*bytes*/, void* /*stream*/) {
  refuse();
}

}  // namespace halay::test
