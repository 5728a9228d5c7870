#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace halay {

/// Any thread may run a reduction, and the bits must not depend on which: an application's thread
/// may flush denormals or round another way.
class DefaultFloatMode {
 public:
  DefaultFloatMode() : saved_(read()) {
    if (differs()) write(kDefault);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() {
    if (differs()) write(saved_);
  }

 private:
#ifdef __x86_64__
  static constexpr std::uint64_t kDefault = 0x1f80, kStatusBits = 0x3f;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kDefault = 0, kStatusBits = 0;
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "Halay runs on x86-64 and AArch64"
#endif
  bool differs() const { return (saved_ & ~kStatusBits) != kDefault; }
  std::uint64_t saved_;
};

}  // namespace halay
