#include "runtime/mpi/lifetime.h"

#include <halay/error.h>

#include <atomic>
#include <mutex>

#include "runtime/common/job.h"
#include "runtime/common/text.h"

namespace halay::mpi {
namespace {

std::atomic<bool> must_finalize = false;

bool ask(int (*query)(int*), const char* call) {
  int answer = 0;
  check(query(&answer), call);
  return answer != 0;
}

// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI is still usable.
void call_at_finalize(void (*function)()) {
  static void (*callback)() = nullptr;
  if (callback != nullptr) return;
  callback = function;
  const auto on_delete = [](MPI_Comm, int, void*, void*) {
    callback();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
}

}  // namespace

Communicator join_world(void (*before_finalize)()) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (ask(MPI_Finalized, "MPI_Finalized")) {
    throw Error(ErrorCode::InvalidUsage, "init() was called after MPI_Finalize");
  }

  const std::optional<Job> job = detect_job();
  int level = MPI_THREAD_SINGLE;
  if (!ask(MPI_Initialized, "MPI_Initialized")) {
    if (!job) return {};
    keep_local_job_off_network(*job);
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    must_finalize = true;
  }
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  if (level < MPI_THREAD_MULTIPLE) {
    throw Error(ErrorCode::InvalidUsage,
                "MPI runs without MPI_THREAD_MULTIPLE, which the background thread needs. Start it "
                "with MPI_Init_thread at that level, or leave starting it to halay::init().");
  }
  call_at_finalize(before_finalize);

  Communicator world = Communicator::world();
  if (job && job->size && *job->size > 1 && world.size() == 1) {
    throw Error(ErrorCode::InvalidSetting,
                concat("the launcher started ", *job->size, " ranks (", job->size_variable,
                       "), but MPI sees 1, so each would train alone. Use the mpirun of the MPI "
                       "that Halay was built with, or srun --mpi=pmix."));
  }
  return world;
}

void skip_finalize() {
  must_finalize = false;
}

void finalize_if_ours() {
  if (must_finalize.exchange(false) && !ask(MPI_Finalized, "MPI_Finalized")) {
    check(MPI_Finalize(), "MPI_Finalize");
  }
}

}  // namespace halay::mpi
