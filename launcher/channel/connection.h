#pragma once

// The connection between halayrun and a rank's supervisor.
//
// Both always read, so that control messages never wait behind output. What keeps memory flat is
// credit: a side may send a window of output or input, and more as the other side passes it on.
//
// Control messages are words. The first ones are the same in every version:
//   halayrun JOB               from halayrun, to whoever connects
//   hello SECRET RANK          the supervisor's answer
//   knock SECRET RANK          instead, on a connection that only shows that the network works
//   welcome                    from halayrun
//   problem CODE TEXT          the program cannot be started
// Reports, from the supervisor:
//   started HOST PLACEMENT     the program is about to run
//   note TEXT                  for the user
//   alive STOPPED              the heartbeat, with "1" while a signal has stopped the rank
//   NOTICE TEXT                from the runtime; see runtime/core/supervisor_link.h
//   leaving                    in an elastic job, it has got SIGTERM, and has not passed that on
//   address ADDRESS            in an elastic job, where other hosts can probe this one
//   unreached SERIAL LIST      the answer to that probe, and each change of it. LIST has pairs of
//                              a machine and "lost" after the silence timeout, "failing" after half
//                              of it, or else "unconfirmed" if it has not answered since the order.
//   dismissed                  the spawner is ending the job, and may kill the supervisor
//   vanished TOLD              the runtime has died without leaving the job, and its script goes on
//   ended STATUS TOLD          as waitpid gives it, and "1" if the rank had been told to end
//   done                       all output has been sent. The supervisor stays until halayrun closes
//                              the connection, since a spawner ends the job when one exits.
// Orders, from halayrun:
//   stop SIGNAL                halayrun has got this signal, so the rank is to save and end
//   failure TEXT               the job cannot go on
//   kill                       the time to save is over
//   blame CODE TRACED          a rank has failed after that notice, so its timeline must show it
//   signal SIGNAL              for all of the rank's processes
//   probe SERIAL LIST          from now on, try these pairs of a machine and its ADDRESS
// From both:
//   credit BYTES               that many bytes have been passed on
//
// In an elastic job, RANK is the worker's number.
//
// A message of the kind Value is a piece for the store, or from it; see store_server.h.
// One of the kind Timeline is passed on as it is; see runtime/elastic/timeline_protocol.h.

#include <optional>
#include <string>
#include <vector>

#include "launcher/base/descriptor.h"
#include "launcher/base/poller.h"
#include "launcher/base/strings.h"

namespace halay::launcher {

struct Message {
  enum class Kind : char {
    Words = 'w',
    Out = 'o',
    Err = 'e',
    In = 'i',
    Answer = 'a',
    Value = 'v',
    Timeline = 't'
  };

  Kind kind;
  std::string bytes;  ///< Empty input is its end.

  static Message of(const StringList& words) { return {Kind::Words, pack(words)}; }

  /// Filled up to three, with empty ones.
  StringList words() const;
};

/// Messages over a stream socket. No call blocks.
class Connection {
 public:
  static constexpr std::size_t kLongestMessage = std::size_t{1} << 20;

  explicit Connection(Descriptor socket = Descriptor());

  /// False after the other side has closed it or has sent nonsense.
  bool is_open() const { return static_cast<bool>(socket_); }
  const Descriptor& socket() const { return socket_; }

  /// What the socket does not take at once is kept for exchange().
  void send(const Message& message);
  void send(const StringList& words) { send(Message::of(words)); }

  void watch(Poller& poller) const;

  /// Sends what is left, and returns what has arrived.
  std::vector<Message> exchange();

  /// Whether TCP has had to send something again, which is still unanswered.
  bool is_retransmitting() const;

 private:
  void flush();

  Descriptor socket_;
  std::string unsent_, unread_;
};

}  // namespace halay::launcher
