#include "benchmarks/bare_mpi.h"

#include <halay/runtime.h>
#include <halay/traits.h>
#include <mpi.h>

#include <climits>
#include <stdexcept>

// MPI_COMM_WORLD ends the job on an error, so there are no codes to check.
namespace bench::mpi {
namespace {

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
  const int last = halay::size() - 1;
  if (halay::rank() == 0) MPI_Send(data, bytes, MPI_BYTE, last, 0, MPI_COMM_WORLD);
  if (halay::rank() == last)
    MPI_Recv(data, bytes, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

}  // namespace

bool is_running() {
  int running = 0;
  MPI_Initialized(&running);
  return running != 0;
}

bool can_run(halay::Collective collective, halay::DataType dtype, std::size_t bytes) {
  return is_running() && bytes <= INT_MAX &&
         (!halay::traits_of(collective).reduces || type_of(dtype) != MPI_DATATYPE_NULL);
}

void barrier() {
  MPI_Barrier(MPI_COMM_WORLD);
}

void sum(void* data, std::size_t bytes, halay::DataType dtype) {
  MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(bytes / halay::size_of(dtype)), type_of(dtype),
                sum_of(dtype), MPI_COMM_WORLD);
}

void run(halay::Collective collective, halay::DataType dtype, const void* input, void* output,
         std::size_t bytes) {
  using enum halay::Collective;
  const auto whole = static_cast<int>(bytes);
  const int share = whole / halay::size();
  const int count = whole / static_cast<int>(halay::size_of(dtype));
  MPI_Comm world = MPI_COMM_WORLD;
  switch (collective) {
    case Allreduce: sum(output, bytes, dtype); break;
    case Broadcast: MPI_Bcast(output, whole, MPI_BYTE, 0, world); break;
    case Allgather: MPI_Allgather(input, share, MPI_BYTE, output, share, MPI_BYTE, world); break;
    case Alltoall: MPI_Alltoall(input, share, MPI_BYTE, output, share, MPI_BYTE, world); break;
    case Gather: MPI_Gather(input, share, MPI_BYTE, output, share, MPI_BYTE, 0, world); break;
    case Scatter: MPI_Scatter(input, share, MPI_BYTE, output, share, MPI_BYTE, 0, world); break;
    case Send: send_to_last(output, whole); break;
    case Barrier: barrier(); break;
    case Reducescatter:
      MPI_Reduce_scatter_block(input, output, count / halay::size(), type_of(dtype), sum_of(dtype),
                               world);
      break;
    case Reduce:
      MPI_Reduce(halay::rank() == 0 ? MPI_IN_PLACE : output, output, count, type_of(dtype),
                 sum_of(dtype), 0, world);
      break;
    default: throw std::logic_error("the sweep has no such collective");
  }
}

}  // namespace bench::mpi
