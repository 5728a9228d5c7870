#include "tests/conformance/job.h"

#include <gtest/gtest.h>
#include <mpi.h>

#include <barrier>
#include <climits>

#include "runtime/core/launch_environment.h"
#include "runtime/transport/threads/thread_job.h"
#include "tests/support/folder_store.h"
#include "tests/support/ranks.h"
#include "tests/support/scratch.h"

namespace halay::test {
namespace {

thread_local int own_rank = 0;

bool uses_threads() {
  return number_in("HALAY_TEST_THREADS").has_value();
}

bool uses_store() {
  return any_is_set({"HALAY_TEST_STORE"});
}

// All starts use one store, so each meets the keys of the one before.
Rendezvous rendezvous_without_mpi() {
  unsetenv("PMIX_RANK");  // As under a launcher that cannot start MPI.
  static const Scratch own;
  std::string folder = own.path();
  folder.resize(PATH_MAX);
  folder = broadcast_beside_halay(folder, 0);
  folder.resize(folder.find('\0'));
  return {std::make_shared<FolderStore>(folder), rank(), size()};
}

// Returns once all threads have called it.
void meet() {
  static std::barrier all(ranks_in_process());
  all.arrive_and_wait();
}

std::jthread start_as(int rank, std::function<void()> body) {
  return std::jthread([rank, body = std::move(body)] {
    own_rank = rank;
    try {
      body();
    } catch (const std::exception& error) {
      ADD_FAILURE() << "rank " << rank << " threw: " << error.what();
    }
  });
}

}  // namespace

int rank_in_process() {
  return own_rank;
}

int ranks_in_process() {
  return number_in("HALAY_TEST_THREADS").value_or(1);
}

void on_each_rank(const std::function<void()>& body) {
  if (!uses_threads()) {
    body();
    return;
  }
  std::vector<std::jthread> ranks(ranks_in_process());
  for (int rank = 0; rank < std::ssize(ranks); ++rank) ranks[rank] = start_as(rank, body);
}

std::jthread start_thread_of_rank(std::function<void()> body) {
  return start_as(own_rank, std::move(body));
}

std::string transport_under_test() {
  if (uses_threads()) return "threads";
  if (!uses_store()) return "mpi";
  return backend_under_test() == "hosts" ? "ucx" : "socket";
}

std::unique_ptr<Runtime> make_runtime(Settings settings) {
  if (uses_store()) return std::make_unique<Runtime>(rendezvous_without_mpi(), settings);
  if (!uses_threads()) return std::make_unique<Runtime>(settings);
  static std::vector<JobConnection> connections;
  static unsigned jobs = 0;
  meet();
  if (own_rank == 0) {
    connections = threads::connect(
        ranks_in_process(), {.seed = ++jobs, .longest_delay = std::chrono::microseconds(200)});
  }
  meet();
  if (backend_under_test() == "hosts") settings.host_id = pretended_host(own_rank);
  return std::make_unique<Runtime>(settings, connections[own_rank]);
}

std::string broadcast_beside_halay(std::string bytes, int root) {
  if (uses_threads()) {
    static std::string shared;
    if (own_rank == root) shared = bytes;
    meet();
    bytes = shared;
    meet();
  } else if (size() > 1) {
    MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, root, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
  }
  return bytes;
}

}  // namespace halay::test
