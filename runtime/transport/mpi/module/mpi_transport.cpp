#include <bit>
#include <thread>

#include "runtime/transport/mpi/module/connection.h"
#include "runtime/transport/mpi/module/final_meeting.h"

namespace halay::mpi {
namespace {

// A request is a pointer in Open MPI, and an int in MPICH.
using RequestBits =
    std::conditional_t<std::is_pointer_v<MPI_Request>, std::uintptr_t, std::uint32_t>;

MPI_Request request_of(const Transfer& transfer) {
  return std::bit_cast<MPI_Request>(static_cast<RequestBits>(transfer.id));
}

// After a failed write to a dead peer's socket, another send corrupts Open MPI 4's event loop,
// which then never returns. One turn of that loop in between prevents it.
bool may_corrupt_event_loop() {
  const std::string version = library_version();
  return version.starts_with("Open MPI v3.") || version.starts_with("Open MPI v4.");
}

void run_event_loop_unless_complete(MPI_Request request) {
  constexpr int kCallsPerTurn = 8;  // Open MPI's, once its last connection has closed.
  for (int calls = 0, done = 0; calls < kCallsPerTurn && done == 0; ++calls)
    check(MPI_Request_get_status(request, &done, MPI_STATUS_IGNORE), "MPI_Request_get_status");
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(std::shared_ptr<Communicator> comm, bool spans_hosts)
      : comm_(std::move(comm)), guards_sockets_(spans_hosts && may_corrupt_event_loop()) {}

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Isend(message.data(), static_cast<int>(message.size()), MPI_BYTE, peer, tag,
                    comm_->get(), &request),
          "MPI_Isend", peer);
    if (guards_sockets_) run_event_loop_unless_complete(request);
    return {std::bit_cast<RequestBits>(request), peer, message.size()};
  }

  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Irecv(room.data(), static_cast<int>(room.size()), MPI_BYTE,
                    peer == kAnyPeer ? MPI_ANY_SOURCE : peer, tag, comm_->get(), &request),
          "MPI_Irecv", peer);
    return {std::bit_cast<RequestBits>(request), peer, room.size(), /*is_receive=*/true};
  }

  bool test(Transfer& transfer) override {
    MPI_Request request = request_of(transfer);
    int done = 0;
    MPI_Status status;
    const int code = MPI_Test(&request, &done, &status);
    // A receive from any rank stays active after it has reported the death of one.
    if (code != MPI_SUCCESS && transfer.is_receive && request != MPI_REQUEST_NULL)
      MPI_Cancel(&request);
    check(code, "MPI_Test", transfer.peer);
    if (done == 0) return false;
    if (transfer.peer == kAnyPeer) {
      int bytes = 0;
      check(MPI_Get_count(&status, MPI_BYTE, &bytes), "MPI_Get_count");
      transfer.peer = status.MPI_SOURCE;
      transfer.bytes = bytes;
    }
    return true;
  }

  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override {
    MPI_Request request = request_of(transfer);
    if (transfer.is_receive) MPI_Cancel(&request);
    keep_until_complete(request, owner);
  }

  void check_among(std::span<const int> /*ranks*/) override { callbacks.check_job(); }

  // MPI has nothing to sleep on.
  void sleep(Duration limit) override { std::this_thread::sleep_for(limit); }

  void abort() noexcept override {
    comm_->never_free();
    final_meeting::must_finalize = false;
  }

 private:
  std::shared_ptr<Communicator> comm_;
  const bool guards_sockets_;
};

}  // namespace

std::shared_ptr<Transport> make_transport(std::shared_ptr<Communicator> comm, bool spans_hosts) {
  return std::make_shared<MpiTransport>(std::move(comm), spans_hosts);
}

}  // namespace halay::mpi
