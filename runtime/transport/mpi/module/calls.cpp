#include "runtime/transport/mpi/module/calls.h"

#include <dlfcn.h>
#include <halay/error.h>

#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "support/backoff.h"
#include "support/text.h"

namespace halay::mpi {
namespace {

thread_local bool is_start_thread = false;
std::atomic<bool> start_must_halt = false, start_has_halted = false;

// Unwinding would free what MPI's unfinished requests still use.
int halt_if_start_thread() {
  if (!is_start_thread) return 0;
  start_has_halted = true;
  while (true) std::this_thread::sleep_for(std::chrono::hours(1));
}

bool is_over(MPI_Request& request) {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
}

}  // namespace

void mark_start_thread() {
  is_start_thread = true;
}

bool halt_start_thread() {
  if (!start_must_halt.exchange(true)) {
    // MPI_Comm_create_group blocks. Open MPI calls such a function while it waits, without locks.
    using Register = int (*)(int (*)());
    if (const auto add = reinterpret_cast<Register>(dlsym(RTLD_DEFAULT, "opal_progress_register")))
      add(halt_if_start_thread);
  }
  return start_has_halted;
}

void check(int code, const char* call, int peer) {
  if (start_must_halt) halt_if_start_thread();
  if (code == MPI_SUCCESS) return;
  callbacks.on_failure();
  std::array<char, MPI_MAX_ERROR_STRING + 1> text{};
  int length = 0;
  if (MPI_Error_string(code, text.data(), &length) != MPI_SUCCESS) text = {'?'};
  const std::string with = peer < 0 ? "" : concat(" with rank ", peer);
  throw Error(ErrorCode::Aborted, concat(call, with, " failed: ", text.data()));
}

std::string library_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING + 1> text{};
  int length = 0;
  check(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

bool wait(MPI_Request& request, Clock::time_point deadline) {
  const Clock::time_point start = Clock::now();
  while (true) {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
    if (done != 0) return true;
    const Clock::time_point now = Clock::now();
    if (now > deadline) return false;
    std::this_thread::sleep_for(polling_interval(now - start));
  }
}

void keep_until_complete(MPI_Request request, std::shared_ptr<void> owner) {
  using Kept = std::pair<MPI_Request, std::shared_ptr<void>>;
  static std::mutex mutex;
  static auto* const kept = new std::list<Kept>;  // Never destroyed: MPI outlives exit handlers.
  static std::size_t next_sweep = 0;
  if (is_over(request)) return;
  const std::scoped_lock lock(mutex);
  if (kept->size() >= next_sweep) {
    kept->remove_if([](Kept& each) { return is_over(each.first); });
    next_sweep = 2 * kept->size();
  }
  kept->emplace_back(request, std::move(owner));
}

MPI_Comm duplicate(MPI_Comm parent) {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(parent, &copy, &request), "MPI_Comm_idup");
  wait(request);
  return copy;
}

Communicator::Communicator(MPI_Comm comm) : comm_(comm) {
  check(MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  check(MPI_Comm_rank(comm, &rank_), "MPI_Comm_rank");
  check(MPI_Comm_size(comm, &size_), "MPI_Comm_size");
}

Communicator::~Communicator() {
  if (!is_kept_) MPI_Comm_free(&comm_);
}

}  // namespace halay::mpi
