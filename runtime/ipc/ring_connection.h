#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <string>

#include "runtime/ipc/doorbell.h"

namespace halay {

/// One end of a connection between two ranks of a host. Messages have any size and arrive in order,
/// and neither end ever blocks. A short one moves a single cache line.
class RingConnection {
 public:
  /// One direction. It lives in shared memory, and all zeros is its first state.
  struct Ring {
    static constexpr std::size_t kFrames = 16;

    struct alignas(64) Frame {
      /// Storing it publishes the rest. Sequentially consistent, for the Doorbell.
      std::atomic<std::uint64_t> number;
      std::uint16_t size;
      std::uint8_t kind;
      bool continued;
      std::array<char, 4020> bytes;
    };

    std::array<Frame, kFrames> frames;
    alignas(64) std::atomic<std::uint64_t> read;  ///< Releases frames to the writer.
  };

  using Deliver = std::function<void(int from, std::uint8_t kind, std::string_view bytes)>;

  RingConnection(int peer, Doorbell& peers_doorbell, Ring& out, Ring& in)
      : peer_(peer), doorbell_(&peers_doorbell), out_(&out), in_(&in) {}

  int peer() const { return peer_; }

  void send(std::uint8_t kind, std::string_view bytes);

  /// Delivers what has arrived, and sends what had found no room. False if nothing happened.
  bool progress(const Deliver& deliver);

  /// Some messages wait for room, and no doorbell will say when there is some.
  bool is_backed_up() const { return !backlog_.empty(); }

 private:
  struct Waiting {
    std::uint8_t kind;
    std::string bytes;
    std::size_t sent = 0;
  };

  std::size_t write(std::uint8_t kind, std::string_view bytes);

  int peer_;
  Doorbell* doorbell_;
  Ring* out_;
  Ring* in_;
  std::uint64_t written_ = 0, read_by_peer_ = 0, read_ = 0;  // Frames.
  std::deque<Waiting> backlog_;
  std::string partial_;
};

}  // namespace halay
