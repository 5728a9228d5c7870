#include "runtime/transport/mpi/module/final_meeting.h"

#include <atomic>
#include <set>
#include <utility>

namespace halay::mpi::final_meeting {
namespace {

std::atomic<Communicator*> meeting_place = nullptr;  // Has all of MPI's ranks. Never freed.

}  // namespace

void prepare(const Communicator& ranks) {
  int world_size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &world_size), "MPI_Comm_size");
  if (meeting_place == nullptr && ranks.size() == world_size)
    meeting_place = new Communicator(duplicate(ranks.get()));
}

// MPI_Finalize deletes the attributes of MPI_COMM_SELF first, while MPI is still usable.
void call_at_finalize(void (*function)()) {
  static void (*callback)() = nullptr;
  if (callback != nullptr) return;
  callback = function;
  const auto on_delete = [](MPI_Comm, int, void*, void*) {
    must_finalize = false;
    callback();
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  check(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
        "MPI_Comm_create_keyval");
  check(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
}

bool attend(Duration limit) {
  static MPI_Request request = MPI_REQUEST_NULL;
  static bool has_begun = false;
  const Communicator* place = meeting_place;
  if (place == nullptr) return true;
  if (!std::exchange(has_begun, true)) check(MPI_Ibarrier(place->get(), &request), "MPI_Ibarrier");
  return wait(request, Clock::now() + limit);
}

void announce_work() {
  const Communicator* place = meeting_place;
  for (int peer = 0; place != nullptr && peer < place->size(); ++peer) {
    if (peer == place->rank()) continue;
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Isend(nullptr, 0, MPI_BYTE, peer, 0, place->get(), &request), "MPI_Isend", peer);
    // A new connection needs this rank's help.
    if (!wait(request, Clock::now() + std::chrono::milliseconds(100)))
      keep_until_complete(request, nullptr);
  }
}

std::vector<int> take_working_ranks() {
  std::set<int> ranks;
  for (const Communicator* place = meeting_place; place != nullptr;) {
    int has_come = 0;
    MPI_Status status;
    check(MPI_Iprobe(MPI_ANY_SOURCE, 0, place->get(), &has_come, &status), "MPI_Iprobe");
    if (has_come == 0) break;
    check(MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, 0, place->get(), MPI_STATUS_IGNORE),
          "MPI_Recv");
    ranks.insert(status.MPI_SOURCE);
  }
  return {ranks.begin(), ranks.end()};
}

}  // namespace halay::mpi::final_meeting
