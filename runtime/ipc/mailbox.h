#pragma once

#include <deque>
#include <functional>
#include <map>

#include "runtime/ipc/host_links.h"

namespace halay {

enum class Topic : std::uint8_t { Negotiation, Watchdog, Timeline, PointToPoint, Sources };

/// Control messages of any size between ranks, without ever blocking. They keep their order for
/// each pair, except that the timeline's bulk may fall behind the other topics.
///
/// Neighbours in the tree that share memory have a RingConnection. All else travels as frames that
/// the transport sends eagerly, so a stopped sender cannot keep the receiver from hearing others.
/// In a job of two ranks there are no others, so frames are long enough for an op's data. A rank of
/// the same host also gets its doorbell rung, which lets it sleep rather than poll the transport.
class Mailbox {
 public:
  static constexpr int kFramesPerCall = 64;

  using Deliver = std::function<void(int from, Topic topic, std::string_view bytes)>;

  /// `world` has all ranks of the job. `links` must outlive it. No frame is longer than
  /// `message_bytes`.
  Mailbox(Channel world, HostLinks& links, std::size_t message_bytes, Deliver deliver);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  void send(int to, Topic topic, std::string&& bytes);

  /// Delivers what has arrived, and completes sends. False if nothing happened. Each look at the
  /// transport can cost a system call, so a caller in a hurry limits the frames that it takes.
  bool progress(int most_frames = kFramesPerCall);

  /// Some senders cannot ring the doorbell.
  bool hears_distant_ranks() const { return distant_; }

  /// A frame is on its way in or out, and only polling will move it.
  bool in_transit() const;

  /// Delivers everything that is still in transit, which must cause no further send. Every rank
  /// must call it. Returns whether all were `clean` and came in time.
  bool close(const Channel& setup, bool clean, Clock::time_point deadline);

 private:
  struct Frame {
    std::shared_ptr<std::string> bytes;
    Transfer transfer;
  };

  bool announced() const { return doorbells_[world_.rank()]->frames.load() > near_received_; }
  void send_frame(int to, std::string bytes, int kind);
  bool complete_sends();
  bool receive_frame();

  Channel world_;
  std::vector<Doorbell*> doorbells_;
  std::vector<RingConnection>& rings_;
  Deliver deliver_;
  RingConnection::Deliver deliver_from_ring_;
  bool distant_;

  std::deque<Frame> sends_;
  std::map<int, std::uint64_t> sent_;  // Frames, by receiver.

  std::shared_ptr<std::string> inbox_;
  std::optional<Transfer> receive_;
  std::map<int, std::string> partial_;  // By sender.
  std::uint64_t received_ = 0;
  std::uint64_t near_received_ = 0;
};

}  // namespace halay
