#include "benchmarks/bare_mpi.h"

#include <mpi.h>

#include <climits>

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

}  // namespace

bool is_running() {
  int running = 0;
  MPI_Initialized(&running);
  return running != 0;
}

bool can_run(halay::Collective collective, halay::DataType dtype, std::size_t bytes) {
  return is_running() && bytes <= INT_MAX &&
         (collective != halay::Collective::Allreduce || type_of(dtype) != MPI_DATATYPE_NULL);
}

void barrier() {
  MPI_Barrier(MPI_COMM_WORLD);
}

void sum(void* data, std::size_t bytes, halay::DataType dtype) {
  MPI_Allreduce(MPI_IN_PLACE, data, static_cast<int>(bytes / halay::size_of(dtype)), type_of(dtype),
                dtype == halay::DataType::Bool ? MPI_LOR : MPI_SUM, MPI_COMM_WORLD);
}

void broadcast(void* data, std::size_t bytes, int root) {
  MPI_Bcast(data, static_cast<int>(bytes), MPI_BYTE, root, MPI_COMM_WORLD);
}

void allgather(const void* own, std::size_t own_bytes, void* all) {
  const auto count = static_cast<int>(own_bytes);
  MPI_Allgather(own, count, MPI_BYTE, all, count, MPI_BYTE, MPI_COMM_WORLD);
}

}  // namespace bench::mpi
