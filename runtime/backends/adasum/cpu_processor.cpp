#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "runtime/backends/adasum/adasum.h"
#include "runtime/backends/reduce/float_mode.h"

namespace halay::adasum {
namespace {

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct Brain {
  explicit Brain(float value) {
    const auto wide = std::bit_cast<std::uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

  std::uint16_t bits;
};

constexpr std::size_t kBlock = 256;
using Block = std::array<double, kBlock>;

template <typename T>
class Rows {
 public:
  explicit Rows(const Level& level) : level_(level) {}

  void measure(int pair) const {
    // Sums side by side, which the compiler may put in vectors without changing their order.
    constexpr std::size_t kSums = 4;
    std::array<double, kSums> ab{}, aa{}, bb{};
    for (std::size_t at = 0; at < level_.count; at += kBlock) {
      const Block a = mix(2 * pair, at), b = mix(2 * pair + 1, at);
      for (std::size_t i = 0; i < kBlock; i += kSums) {
        for (std::size_t k = 0; k < kSums; ++k) {
          ab[k] += a[i + k] * b[i + k];
          aa[k] += a[i + k] * a[i + k];
          bb[k] += b[i + k] * b[i + k];
        }
      }
    }
    const auto total = [](const auto& sums) { return (sums[0] + sums[1]) + (sums[2] + sums[3]); };
    level_.dots[pair] = {total(ab), total(aa), total(bb)};
  }

  void combine() const {
    for (std::size_t at = 0; at < level_.count; at += kBlock) {
      const Block sum = mix(0, at);
      T* result = row(0) + at;
      for (std::size_t i = 0; i < length(at); ++i) {
        result[i] = static_cast<T>(static_cast<Wide>(sum[i] * level_.postscale));
      }
    }
  }

 private:
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;

  T* row(int index) const { return reinterpret_cast<T*>(level_.rows + index * level_.stride); }
  std::size_t length(std::size_t at) const { return std::min(kBlock, level_.count - at); }

  // The weighted sum of one side's rows, from element `at` on. Zero past their end.
  Block mix(int side, std::size_t at) const {
    Block sum{};
    const std::size_t count = length(at);
    for (int index = level_.first_row(side); index < level_.first_row(side + 1); ++index) {
      const T* values = row(index) + at;
      const double weight = level_.weights[index];
      for (std::size_t i = 0; i < count; ++i) sum[i] += weight * static_cast<Wide>(values[i]);
    }
    return sum;
  }

  const Level& level_;
};

template <typename T>
void run(const Level& level) {
  if (level.is_root()) {
    Rows<T>(level).combine();
    return;
  }
  for (int pair = 0; pair < level.pairs(); ++pair) Rows<T>(level).measure(pair);
}

class CpuProcessor final : public Processor {
 public:
  std::shared_ptr<std::byte> allocate(std::size_t bytes, Batch& /*first*/) override {
    auto* memory = static_cast<std::byte*>(std::calloc(bytes, 1));
    if (memory == nullptr) throw std::bad_alloc();
    return {memory, [](std::byte* used) { std::free(used); }};
  }

  int buckets() const override { return 1; }

  void compute(std::span<const Level> tensors, const Batch& /*before*/, Batch& /*after*/) override {
    const DefaultFloatMode mode;
    for (const Level& level : tensors) {
      for (int row = 0; row < level.ranks; ++row) weigh(level, row);
      switch (level.dtype) {
        case DataType::Float16: run<Half>(level); break;
        case DataType::BFloat16: run<Brain>(level); break;
        case DataType::Float32: run<float>(level); break;
        default: run<double>(level);
      }
    }
  }
};

}  // namespace

std::unique_ptr<Processor> make_cpu_processor() {
  return std::make_unique<CpuProcessor>();
}

}  // namespace halay::adasum
