#pragma once

#include <deque>
#include <functional>
#include <map>

#include "runtime/ipc/ring_connection.h"
#include "runtime/transport/mpi/communicator.h"

namespace halay::mpi {

enum class Channel : std::uint8_t { Negotiation, Watchdog, Timeline };

/// Messages of any size between ranks, without ever blocking. They keep their order for each pair,
/// except that the timeline's bulk may fall behind the other channels.
///
/// Neighbours in the tree that share memory have a RingConnection. All else travels as frames that
/// MPI sends eagerly, so a stopped sender cannot hold up the receiver. A rank of the same host also
/// gets its doorbell rung, which lets it sleep rather than poll MPI.
class Mailbox {
 public:
  using Deliver = std::function<void(int from, Channel channel, std::string_view bytes)>;

  /// `doorbells` has an entry for each rank, null where it cannot be reached; never for this rank.
  Mailbox(Communicator comm, std::vector<Doorbell*> doorbells, std::vector<RingConnection> tubes,
          Deliver deliver);

  void send(int to, Channel channel, std::string_view bytes);

  /// Delivers what has arrived, and completes sends. False if nothing happened.
  bool progress();

  /// Some senders cannot ring the doorbell.
  bool hears_distant_ranks() const { return distant_; }

  /// A frame is on its way in or out, and only polling will move it.
  bool in_transit() const;

  /// Delivers everything that is still in transit, which must cause no further send. Every rank
  /// must call it. Returns whether all were `clean` and came in time. If not, MPI may go on using
  /// this object.
  bool close(bool clean, Clock::time_point deadline);

 private:
  static constexpr std::size_t kFrameBytes = 3968;  // Open MPI is eager up to 4 KiB with headers.

  struct Frame {
    std::string bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  // What close() adds up over all ranks.
  struct Tally {
    std::uint64_t frames = 0;
    std::uint64_t unclean = 0;
  };

  bool announced() const { return doorbells_[comm_.rank()]->letters.load() > near_received_; }
  bool complete_sends();
  bool receive_frame();

  Communicator comm_;
  std::vector<Doorbell*> doorbells_;
  std::vector<RingConnection> tubes_;
  Deliver deliver_;
  RingConnection::Deliver deliver_from_tube_;
  bool distant_;

  std::deque<Frame> sends_;  // A deque, since MPI points into it.
  std::vector<Tally> sent_;  // By receiver.
  Tally expected_;

  std::string inbox_;
  MPI_Request receive_ = MPI_REQUEST_NULL;
  std::map<int, std::string> partial_;  // By sender.
  std::uint64_t received_ = 0;
  std::uint64_t near_received_ = 0;
};

}  // namespace halay::mpi
