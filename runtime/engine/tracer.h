#pragma once

#include <span>

#include "runtime/engine/membership.h"
#include "runtime/engine/operation.h"
#include "runtime/mpi/mailbox.h"
#include "timeline/recorder.h"
#include "timeline/trace_file.h"

namespace halay {

/// The engine's side of the timeline: what it records about ops, and how that gets to rank 0.
class Tracer {
 public:
  /// Null if no timeline is wanted. Every rank must call it, and all throw InvalidSetting if rank 0
  /// cannot write the file.
  static std::unique_ptr<Tracer> open(const mpi::Communicator& world, const Membership& membership);

  Tracer(const Membership& membership, Clock::time_point origin,
         std::unique_ptr<timeline::TraceFile> file);

  timeline::Recorder& recorder() { return recorder_; }

  /// An op that ended without moving data: a barrier, an empty tensor or, if given, an error.
  void record(const Operation& operation, const Error* error);

  /// A batch whose results are there, and its ops.
  void record(const Batch& batch, std::string_view backend, std::span<const Share> shares);

  /// Sends what has been recorded to rank 0's file.
  void ship(mpi::Mailbox& mailbox);

  /// The same for the last time, with a note and a warning if events were dropped.
  void ship_last(mpi::Mailbox& mailbox);

  /// On rank 0: takes another rank's lines.
  void receive(std::string_view lines);

  /// On rank 0: writes what is left, and ignores all that comes later.
  void close_file() { file_.reset(); }

 private:
  const Membership& membership_;
  timeline::Recorder recorder_;
  std::unique_ptr<timeline::TraceFile> file_;
};

}  // namespace halay
