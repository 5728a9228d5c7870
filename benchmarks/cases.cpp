#include "benchmarks/cases.h"

#include <halay/torch.h>

#include <cstring>
#include <map>

#include "benchmarks/bare_mpi.h"

namespace bench {
namespace {

using halay::Collective;
using halay::DataType;

std::map<DataType, at::ScalarType> scalar_types() {
  using enum DataType;
  return {{Float16, at::kHalf},
          {BFloat16, at::kBFloat16},
          {Float32, at::kFloat},
          {Float64, at::kDouble},
          {Int8, at::kChar},
          {Int16, at::kShort},
          {Int32, at::kInt},
          {Int64, at::kLong},
          {UInt8, at::kByte},
          {Bool, at::kBool},
          {Complex64, at::kComplexFloat},
          {Complex128, at::kComplexDouble}};
}

// Values repeat after a prime number of elements, so a chunk in the wrong place shows.
constexpr std::int64_t kPeriod = 1021;

// 0 to 3 on the first 31 ranks and 0 on the others, so that every dtype holds every sum exactly.
at::Tensor period_of(int rank) {
  const auto generator = at::make_generator<at::CPUGeneratorImpl>(rank + 1);
  if (rank >= 31) return torch::zeros({kPeriod}, at::kLong);
  at::Tensor values = torch::randint(4, {kPeriod}, generator, at::kLong);
  values[0] = rank % 3 + 1;  // Also a single number must change when it is summed.
  return values;
}

at::Tensor repeated(const at::Tensor& period, std::int64_t count, at::ScalarType type) {
  return period.to(type).repeat({count / kPeriod + 1}).narrow(0, 0, count);
}

at::Tensor result_of(Collective collective, std::int64_t count, at::ScalarType type) {
  std::vector<at::Tensor> parts;
  parts.reserve(halay::size());
  for (int rank = 0; rank < halay::size(); ++rank) parts.push_back(period_of(rank));
  if (collective == Collective::Broadcast) return repeated(parts.front(), count, type);
  if (collective == Collective::Allreduce) return repeated(torch::stack(parts).sum(0), count, type);
  for (at::Tensor& part : parts) part = repeated(part, count, type);
  return torch::cat(parts);
}

struct Tensors {
  at::Tensor first, own, result, expected;
};

Step with_halay(Collective collective, const std::shared_ptr<Tensors>& t) {
  if (collective == Collective::Allreduce) {
    return [t] { halay::allreduce_(t->own, {.name = "sweep", .op = halay::Sum}); };
  }
  if (collective == Collective::Broadcast) {
    return [t] { halay::broadcast_(t->own, 0, {.name = "sweep"}); };
  }
  return [t] { t->result = halay::allgather(t->own, {.name = "sweep"}); };
}

Step with_mpi(Collective collective, DataType dtype, const std::shared_ptr<Tensors>& t) {
  if (!mpi::can_run(collective, dtype, t->expected.nbytes())) return nullptr;
  if (collective == Collective::Allreduce) {
    return [t, dtype] { mpi::sum(t->own.data_ptr(), t->own.nbytes(), dtype); };
  }
  if (collective == Collective::Broadcast) {
    return [t] { mpi::broadcast(t->own.data_ptr(), t->own.nbytes(), 0); };
  }
  return [t] {
    t->result = torch::empty_like(t->expected);
    mpi::allgather(t->own.data_ptr(), t->own.nbytes(), t->result.data_ptr());
  };
}

}  // namespace

std::vector<DataType> sweepable_dtypes() {
  std::vector<DataType> dtypes;
  for (const auto& [dtype, type] : scalar_types()) dtypes.push_back(dtype);
  return dtypes;
}

Case make_case(Collective collective, DataType dtype, std::size_t bytes) {
  const bool gathers = collective == Collective::Allgather;
  const std::size_t unit = halay::size_of(dtype) * (gathers ? halay::size() : 1);
  const auto count = static_cast<std::int64_t>((bytes + unit - 1) / unit);
  const at::ScalarType type = scalar_types().at(dtype);

  const auto t = std::make_shared<Tensors>();
  t->first = repeated(period_of(halay::rank()), count, type);
  t->own = t->first.clone();
  t->expected = result_of(collective, count, type);
  const at::Tensor copied = gathers ? torch::zeros_like(t->expected) : t->own;
  return {
      .bytes = t->expected.nbytes(),
      .reset =
          [t, gathers] {
            std::memcpy(t->own.data_ptr(), t->first.data_ptr(), t->own.nbytes());
            // The allocator may hand the same memory to the next result.
            if (gathers && t->result.defined()) t->result.zero_();
            t->result = gathers ? at::Tensor() : t->own;
          },
      .with_halay = with_halay(collective, t),
      .with_mpi = with_mpi(collective, dtype, t),
      .copy = [t,
               copied] { std::memcpy(copied.data_ptr(), t->expected.data_ptr(), copied.nbytes()); },
      .check =
          [t, collective, dtype] {
            if (t->result.defined() && t->result.nbytes() == t->expected.nbytes() &&
                std::memcmp(t->result.data_ptr(), t->expected.data_ptr(), t->result.nbytes()) ==
                    0) {
              return;
            }
            throw std::runtime_error(c10::str(
                "rank ", halay::rank(), " got a wrong result from ", halay::name_of(collective),
                " of ", t->expected.nbytes(), " bytes of ", halay::name_of(dtype)));
          }};
}

}  // namespace bench
