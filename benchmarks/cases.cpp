#include "benchmarks/cases.h"

#include <halay/torch.h>
#include <halay/traits.h>

#include <algorithm>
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

bool is_in_place(Collective collective) {
  using enum Collective;
  return collective == Allreduce || collective == Reduce || collective == Broadcast ||
         collective == Send || collective == Barrier;
}

// Halay returns a new tensor from these, so MPI gets one too.
bool makes_its_result(Collective collective) {
  using enum Collective;
  return collective == Allgather || collective == Alltoall || collective == Reducescatter;
}

bool gathers(Collective collective) {
  return collective == Collective::Allgather || collective == Collective::Gather;
}

// Whether the collective changes anything on this rank.
bool gives_a_result(Collective collective) {
  using enum Collective;
  if (collective == Reduce || collective == Gather) return halay::rank() == 0;
  if (collective == Send) return halay::rank() == halay::size() - 1;
  return collective != Barrier;
}

// `count` is that of each rank's input.
at::Tensor result_of(Collective collective, std::int64_t count, at::ScalarType type) {
  using enum Collective;
  const auto own_share = [count](const at::Tensor& whole) {
    const std::int64_t share = count / halay::size();
    return whole.narrow(0, halay::rank() * share, share).clone();
  };
  std::vector<at::Tensor> parts;
  parts.reserve(halay::size());
  for (int rank = 0; rank < halay::size(); ++rank) parts.push_back(period_of(rank));
  if (gathers(collective) || collective == Alltoall) {
    for (at::Tensor& part : parts) {
      part = repeated(part, count, type);
      if (collective == Alltoall) part = own_share(part);
    }
    return torch::cat(parts);
  }
  const bool sums = halay::traits_of(collective).reduces;
  const at::Tensor whole = repeated(sums ? torch::stack(parts).sum(0) : parts.front(), count, type);
  return is_in_place(collective) ? whole : own_share(whole);
}

struct Tensors {
  at::Tensor first, own, result, expected;
};

// Reduce, gather and scatter, which only torch.distributed offers on tensors.
halay::Request rooted_request(Collective collective, DataType dtype, const Tensors& t) {
  halay::Request request{.name = "sweep", .signature = {.collective = collective, .dtype = dtype}};
  if (collective == Collective::Reduce) {
    request.signature.shape = {t.own.numel()};
    request.signature.op = halay::Sum;
    request.input = request.output = t.own.data_ptr();
    return request;
  }
  const at::Tensor& share = gathers(collective) ? t.own : t.result;
  const at::Tensor& whole = gathers(collective) ? t.result : t.own;
  request.signature.shape = {share.numel()};
  for (int rank = 0; rank < halay::size(); ++rank) {
    void* block = static_cast<std::byte*>(whole.data_ptr()) + rank * share.nbytes();
    void* of_root = halay::rank() == 0 ? block : nullptr;
    void* for_root = rank == 0 ? share.data_ptr() : nullptr;
    request.blocks.push_back(gathers(collective) ? halay::Block{for_root, of_root}
                                                 : halay::Block{of_root, for_root});
  }
  return request;
}

void send_to_last(const at::Tensor& tensor) {
  if (halay::rank() == 0) halay::send(tensor, halay::size() - 1);
  if (halay::rank() == halay::size() - 1) halay::receive(tensor, 0);
}

Step with_halay(Collective collective, DataType dtype, const std::shared_ptr<Tensors>& t) {
  using enum Collective;
  switch (collective) {
    case Allreduce: return [t] { halay::allreduce_(t->own, {.name = "sweep", .op = halay::Sum}); };
    case Broadcast: return [t] { halay::broadcast_(t->own, 0, {.name = "sweep"}); };
    case Allgather: return [t] { t->result = halay::allgather(t->own, {.name = "sweep"}); };
    case Alltoall: return [t] { t->result = halay::alltoall(t->own, {.name = "sweep"}).output; };
    case Reducescatter:
      return [t] { t->result = halay::reducescatter(t->own, {.name = "sweep", .op = halay::Sum}); };
    case Send: return [t] { send_to_last(t->own); };
    case Barrier: return [] { halay::barrier({.name = "sweep"}); };
    default:
      return
          [t, request = rooted_request(collective, dtype, *t)] { halay::runtime().run(request); };
  }
}

Step with_mpi(Collective collective, DataType dtype, std::size_t bytes,
              const std::shared_ptr<Tensors>& t) {
  if (!mpi::can_run(collective, dtype, bytes)) return nullptr;
  return [=] {
    if (makes_its_result(collective)) t->result = torch::empty_like(t->expected);
    mpi::run(collective, dtype, t->own.data_ptr(), t->result.data_ptr(), bytes);
  };
}

void reset(Collective collective, Tensors& t) {
  if (collective == Collective::Barrier) return;
  std::memcpy(t.own.data_ptr(), t.first.data_ptr(), t.own.nbytes());
  // Also a result that is dropped, since the allocator may hand its memory to the next one.
  if (!is_in_place(collective) && t.result.defined()) t.result.zero_();
  if (makes_its_result(collective)) t.result.reset();
}

void check(Collective collective, DataType dtype, const Tensors& t) {
  if (!gives_a_result(collective)) return;
  if (t.result.defined() && t.result.nbytes() == t.expected.nbytes() &&
      std::memcmp(t.result.data_ptr(), t.expected.data_ptr(), t.result.nbytes()) == 0) {
    return;
  }
  throw std::runtime_error(c10::str("rank ", halay::rank(), " got a wrong result from ",
                                    halay::name_of(collective), " of ", t.own.nbytes(),
                                    " bytes of ", halay::name_of(dtype)));
}

// Between the tensors of the collective, where they are large enough.
Step copy_of(std::size_t bytes, const Tensors& t) {
  const at::Tensor from = t.expected.nbytes() == bytes ? t.expected : t.first;
  const at::Tensor to = t.own.nbytes() == bytes ? t.own : torch::zeros_like(from);
  return [from, to] {
    std::copy_n(static_cast<const std::byte*>(from.data_ptr()), to.nbytes(),
                static_cast<std::byte*>(to.data_ptr()));
  };
}

}  // namespace

std::vector<Collective> sweepable_collectives() {
  using enum Collective;
  return {Allreduce, Broadcast, Allgather, Reducescatter, Alltoall,
          Reduce,    Gather,    Scatter,   Send,          Barrier};
}

std::vector<DataType> sweepable_dtypes() {
  std::vector<DataType> dtypes;
  for (const auto& [dtype, type] : scalar_types()) dtypes.push_back(dtype);
  return dtypes;
}

Case make_case(Collective collective, DataType dtype, std::size_t bytes, Memory memory) {
  const std::size_t shares = is_in_place(collective) ? 1 : halay::size();
  const std::size_t unit = halay::size_of(dtype) * shares;
  const std::size_t share = collective == Collective::Barrier ? 0 : (bytes + unit - 1) / unit;
  const auto count = static_cast<std::int64_t>(gathers(collective) ? share : share * shares);
  const at::ScalarType type = scalar_types().at(dtype);

  const auto t = std::make_shared<Tensors>();
  t->first = repeated(period_of(halay::rank()), count, type);
  t->own = t->first.clone();
  if (memory == Memory::Shared) halay::move_to_shared_(t->own);
  t->expected = result_of(collective, count, type);
  t->result = is_in_place(collective) ? t->own : torch::empty_like(t->expected);
  return {.bytes = share * unit,
          .reset = [=] { reset(collective, *t); },
          .with_halay = with_halay(collective, dtype, t),
          .with_mpi = with_mpi(collective, dtype, share * unit, t),
          .copy = copy_of(share * unit, *t),
          .check = [=] { check(collective, dtype, *t); }};
}

}  // namespace bench
