// A product with a thin matrix is bound by memory, so each of these passes over the gradient and
// the error once, where BLAS would take a pass for each term. Multiplies and adds are never fused
// (-ffp-contract=off), and neither the vectors nor the tiles depend on the CPU or on the threads.

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>

#include "torch_ops/ops/core/compute_threads.h"
#include "torch_ops/optimizer/low_rank/products.h"

namespace halay::detail {
namespace {

using Index = std::int64_t;
using Floats = float __attribute__((vector_size(32)));
using Doubles = double __attribute__((vector_size(32)));

template <typename T>
using Vector = std::conditional_t<std::is_same_v<T, float>, Floats, Doubles>;
template <typename T>
constexpr Index kLanes = sizeof(Vector<T>) / sizeof(T);

// By reference, since a vector's calling convention depends on the instruction set.
void load(auto& to, const void* from) {
  std::memcpy(&to, from, sizeof to);
}

void store(void* to, const auto& from) {
  std::memcpy(to, &from, sizeof from);
}

// The part of a matrix that one thread takes at a time.
struct Tile {
  Index band, strip;  // Its place among the tiles.
  Index top, bottom, left, right;
};

struct Tiling {
  // The tiles' partial sums take a 32nd of the matrix.
  Tiling(const at::Tensor& matrix, Index rank)
      : rows(matrix.size(0)),
        columns(matrix.size(1)),
        height(std::max<Index>(128, 32 * rank)),
        width(std::max<Index>(2048, 32 * rank)) {}

  Index bands() const { return (rows + height - 1) / height; }
  Index strips() const { return (columns + width - 1) / width; }

  Tile operator[](Index number) const {
    const Index band = number / strips(), strip = number % strips();
    return {band,          strip,
            band * height, std::min(rows, (band + 1) * height),
            strip * width, std::min(columns, (strip + 1) * width)};
  }

  Index rows, columns, height, width;
};

// Calls `kernel<K>(tile, row, k)` for each row, and for each run of K terms of the rank. The kernel
// is a copy, so that no store can change it, and it stays in registers.
template <typename Kernel>
[[gnu::flatten]] void run_tile(const Kernel& shared, const Tile& shared_tile, Index rank) {
  const Kernel kernel = shared;
  const Tile tile = shared_tile;
  for (Index row = tile.top; row < tile.bottom; ++row) {
    Index k = 0;
    for (; k + 4 <= rank; k += 4) kernel.template operator()<4>(tile, row, k);
    if (k + 2 <= rank) kernel.template operator()<2>(tile, row, k);
    if (rank % 2 == 1) kernel.template operator()<1>(tile, row, rank - 1);
  }
}

#ifdef __x86_64__
template <typename Kernel>
[[gnu::target("avx2"), gnu::flatten]] void run_tile_with_avx2(const Kernel& kernel,
                                                              const Tile& tile, Index rank) {
  run_tile(kernel, tile, rank);
}
#endif

void run_tiles(const Tiling& tiling, Index rank, const auto& kernel) {
  run_on_intra_op_threads(static_cast<int>(tiling.bands() * tiling.strips()), [&](int number) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
      run_tile_with_avx2(kernel, tiling[number], rank);
      return;
    }
#endif
    run_tile(kernel, tiling[number], rank);
  });
}

// Calls `visit(zero, column)`, where `zero` is a vector or, at the end, a scalar.
template <typename T>
void for_columns(const Tile& tile, const auto& visit) {
  Index column = tile.left;
  for (; column + kLanes<T> <= tile.right; column += kLanes<T>) visit(Vector<T>{}, column);
  for (; column < tile.right; ++column) visit(T{}, column);
}

template <typename T>
struct Reader {
  explicit Reader(const CorrectedGradient& m)
      : error(m.error.const_data_ptr<T>()),
        gradient(m.gradient.const_data_ptr<T>()),
        weight(m.loss_scale.defined() ? static_cast<T>(1 / m.loss_scale.item<double>()) : 1) {}

  template <typename V>
  void read(V& values, Index place) const {
    V addend;
    load(values, error + place);
    load(addend, gradient + place);
    values += addend * weight;
  }

  const T* error;
  const T* gradient;
  T weight;
};

template <typename T, std::size_t K>
std::array<T, K> terms_at(const T* first) {
  std::array<T, K> terms;
  load(terms, first);
  return terms;
}

template <typename T>
at::Tensor project_tiles(const CorrectedGradient& m, const at::Tensor& transposed) {
  const Index rows = m.error.size(0), columns = m.error.size(1), rank = transposed.size(0);
  const Tiling tiling(m.error, rank);
  const at::Tensor parts = at::empty({tiling.strips(), rows, rank}, m.error.options());
  const Reader<T> reader(m);
  const T* const factor = transposed.const_data_ptr<T>();
  T* const out = parts.mutable_data_ptr<T>();
  run_tiles(tiling, rank, [=]<int K>(const Tile& tile, Index row, Index k) {
    std::array<Vector<T>, K> lanes{};
    std::array<T, K> sums{};
    for_columns<T>(tile, [&]<typename V>(const V& /*zero*/, Index column) {
      V values, term;
      reader.read(values, row * columns + column);
      for (int i = 0; i < K; ++i) {
        load(term, factor + (k + i) * columns + column);
        if constexpr (std::is_same_v<V, T>) {
          sums[i] += values * term;
        } else {
          lanes[i] += values * term;
        }
      }
    });
    for (int i = 0; i < K; ++i) {
      const Vector<T> total = lanes[i];
      for (int lane = 0; lane < kLanes<T>; ++lane) sums[i] += total[lane];
    }
    store(out + (tile.strip * rows + row) * rank + k, sums);
  });
  return parts.sum(0);
}

template <typename T>
at::Tensor coefficients_of_tiles(const CorrectedGradient& m, const at::Tensor& basis) {
  const Index columns = m.error.size(1), rank = basis.size(1);
  const Tiling tiling(m.error, rank);
  const at::Tensor parts = at::zeros({tiling.bands(), rank, columns}, m.error.options());
  const Reader<T> reader(m);
  const T* const left = basis.const_data_ptr<T>();
  T* const out = parts.mutable_data_ptr<T>();
  run_tiles(tiling, rank, [=]<int K>(const Tile& tile, Index row, Index k) {
    const auto terms = terms_at<T, K>(left + row * rank + k);
    for_columns<T>(tile, [&]<typename V>(const V& /*zero*/, Index column) {
      V values, sum;
      reader.read(values, row * columns + column);
      for (int i = 0; i < K; ++i) {
        T* const place = out + (tile.band * rank + k + i) * columns + column;
        load(sum, place);
        sum += values * terms[i];
        store(place, sum);
      }
    });
  });
  return parts.sum(0);
}

// Makes `result` the product of `left` and `right`, plus what `start(values, place)` leaves in
// values that are zero.
template <typename T>
void add_product(const at::Tensor& result, const at::Tensor& left, const at::Tensor& right,
                 const auto& start) {
  const Index columns = result.size(1), rank = left.size(1);
  const T *const lefts = left.const_data_ptr<T>(), *const rights = right.const_data_ptr<T>();
  T* const out = result.mutable_data_ptr<T>();
  run_tiles(Tiling(result, rank), rank, [=]<int K>(const Tile& tile, Index row, Index k) {
    const auto terms = terms_at<T, K>(lefts + row * rank + k);
    for_columns<T>(tile, [&]<typename V>(const V& zero, Index column) {
      const Index place = row * columns + column;
      V sum = zero, values;
      if (k == 0) {
        start(sum, place);
      } else {
        load(sum, out + place);
      }
      for (int i = 0; i < K; ++i) {
        load(values, rights + (k + i) * columns + column);
        sum += values * terms[i];
      }
      store(out + place, sum);
    });
  });
}

auto with_type_of(const at::Tensor& tensor, const auto& use) {
  return tensor.scalar_type() == at::kDouble ? use(double{}) : use(float{});
}

class CpuProducts final : public Products {
 public:
  void project(const CorrectedGradient& m, const at::Tensor& factor,
               const at::Tensor& left) const override {
    left.copy_(with_type_of(
        factor, [&]<typename T>(T) { return project_tiles<T>(m, factor.t().contiguous()); }));
  }

  at::Tensor coefficients(const CorrectedGradient& m, const at::Tensor& basis) const override {
    return with_type_of(
        basis, [&]<typename T>(T) { return coefficients_of_tiles<T>(m, basis.contiguous()); });
  }

  void keep_error(const CorrectedGradient& m, const at::Tensor& basis,
                  const at::Tensor& coefficients, const at::Tensor& is_finite) const override {
    if (is_finite.defined() && !is_finite.item<bool>()) return;
    with_type_of(basis, [&]<typename T>(T) {
      const Reader<T> reader(m);
      add_product<T>(m.error, basis.neg().contiguous(), coefficients.contiguous(),
                     [reader](auto& values, Index place) { reader.read(values, place); });
    });
  }

  at::Tensor round(const at::Tensor& factors) const override { return factors; }

  void multiply(const at::Tensor& left, const at::Tensor& right,
                const at::Tensor& product) const override {
    const bool is_narrow = product.scalar_type() != left.scalar_type();
    const at::Tensor wide = is_narrow ? at::empty(product.sizes(), left.options()) : product;
    with_type_of(left, [&]<typename T>(T) {
      add_product<T>(wide, left.contiguous(), right.t().contiguous(), [](auto&, Index) {});
    });
    if (is_narrow) product.copy_(wide);
  }
};

}  // namespace

const Products& Products::on_cpu() {
  static const auto* const products =
      new CpuProducts;  // Never destroyed: optimizers may be static.
  return *products;
}

}  // namespace halay::detail
