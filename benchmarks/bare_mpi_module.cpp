#include "benchmarks/bare_mpi_module.h"

#include <mpi.h>

#include <stdexcept>

// MPI_COMM_WORLD ends the job on an error, so there are no codes to check.
namespace bench::mpi {
namespace {

int own_rank = 0, world_size = 1;

MPI_Datatype type_of(halay::DataType dtype) {
  using enum halay::DataType;
  switch (dtype) {
    case Float32: return MPI_FLOAT;
    case Float64: return MPI_DOUBLE;
    case Int8: return MPI_INT8_T;
    case Int16: return MPI_INT16_T;
    case Int32: return MPI_INT32_T;
    case Int64: return MPI_INT64_T;
    case UInt8: return MPI_UINT8_T;
    case Bool: return MPI_C_BOOL;
    case Complex64: return MPI_C_FLOAT_COMPLEX;
    case Complex128: return MPI_C_DOUBLE_COMPLEX;
    default: return MPI_DATATYPE_NULL;
  }
}

MPI_Op sum_of(halay::DataType dtype) {
  return dtype == halay::DataType::Bool ? MPI_LOR : MPI_SUM;
}

void send_to_last(void* data, int bytes) {
  const int last = world_size - 1;
  if (own_rank == 0) MPI_Send(data, bytes, MPI_BYTE, last, 0, MPI_COMM_WORLD);
  if (own_rank == last) MPI_Recv(data, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

bool can_sum(halay::DataType dtype) {
  return type_of(dtype) != MPI_DATATYPE_NULL;
}

void barrier() {
  MPI_Barrier(MPI_COMM_WORLD);
}

void run(halay::Collective collective, const Extent& extent, const void* input, void* output) {
  using enum halay::Collective;
  const auto [dtype, whole, count] = extent;
  const int share = whole / world_size;
  MPI_Comm world = MPI_COMM_WORLD;
  switch (collective) {
    case Allreduce:
      MPI_Allreduce(MPI_IN_PLACE, output, count, type_of(dtype), sum_of(dtype), world);
      break;
    case Broadcast: MPI_Bcast(output, whole, MPI_BYTE, 0, world); break;
    case Allgather: MPI_Allgather(input, share, MPI_BYTE, output, share, MPI_BYTE, world); break;
    case Alltoall: MPI_Alltoall(input, share, MPI_BYTE, output, share, MPI_BYTE, world); break;
    case Gather: MPI_Gather(input, share, MPI_BYTE, output, share, MPI_BYTE, 0, world); break;
    case Scatter: MPI_Scatter(input, share, MPI_BYTE, output, share, MPI_BYTE, 0, world); break;
    case Send: send_to_last(output, whole); break;
    case Barrier: barrier(); break;
    case Reducescatter:
      MPI_Reduce_scatter_block(input, output, count / world_size, type_of(dtype), sum_of(dtype),
                               world);
      break;
    case Reduce:
      MPI_Reduce(own_rank == 0 ? MPI_IN_PLACE : output, output, count, type_of(dtype),
                 sum_of(dtype), 0, world);
      break;
    default: throw std::logic_error("the sweep has no such collective");
  }
}

}  // namespace

const Calls* halay_bench_mpi_calls() {
  static constexpr Calls kCalls{.can_sum = can_sum, .barrier = barrier, .run = run};
  MPI_Comm_rank(MPI_COMM_WORLD, &own_rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  return &kCalls;
}

}  // namespace bench::mpi
