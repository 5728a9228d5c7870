#include "runtime/transport/mpi/finalize.h"

#include "runtime/transport/mpi/loader.h"

// All but the first are called only in a process that has connected over MPI.
namespace halay::mpi {

bool must_finalize() {
  return loaded_module() != nullptr && loaded_module()->must_finalize();
}

void finalize() {
  loaded_module()->finalize();
}

bool meet_to_finalize(Duration limit) {
  return loaded_module()->meet_to_finalize(limit);
}

void announce_work() {
  loaded_module()->announce_work();
}

std::vector<int> take_working_ranks() {
  return loaded_module()->take_working_ranks();
}

bool halt_start() {
  return loaded_module()->halt_start();
}

bool finalize_alone() {
  return loaded_module()->finalize_alone();
}

}  // namespace halay::mpi
