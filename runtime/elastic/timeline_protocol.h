#pragma once

// The timeline of an elastic job is written by halayrun, the one process that lasts. Each worker
// sends its events there, through a socket to its supervisor that carries nothing else:
//   lines TEXT                 a piece of a shipment
//   ping SENT ID FULL          ends a shipment for the timeline ID. One that does not end is
//                              dropped, so a killed worker leaves no half event.
//   want SENT BYTES PATH       the settings' timeline. Only the job's first request opens it.
//   open SENT BYTES PATH       replaces the running timeline, unless that has the same path. An
//                              empty path only ends it.
//   close SENT                 all workers have left the timeline that was replaced
// SENT is the worker's clock. halayrun answers all but the first with a TimelineState.

#include <cstdint>
#include <sstream>
#include <string>

#include "support/text.h"

namespace halay::elastic {

/// Names that socket, which is abstract and of the type SOCK_SEQPACKET.
inline constexpr const char* kTimelineSocket = "HALAYRUN_TIMELINE_SOCKET";

/// Times are nanoseconds.
struct TimelineState {
  std::int64_t sent = 0;    ///< Of the request.
  std::int64_t origin = 0;  ///< The timeline's start, on halayrun's clock.
  std::int64_t now = 0;     ///< Since then.
  int id = 0;               ///< Of the running timeline. 0 for none.
  std::int64_t room = 0;    ///< The bytes that this worker's next shipment may have.
  bool from_init = false;
  int error = 0;  ///< The errno of a file that could not be opened.

  std::string encode() const {
    return concat(sent, ' ', origin, ' ', now, ' ', id, ' ', room, ' ', from_init, ' ', error);
  }

  static TimelineState decode(const std::string& text) {
    TimelineState state;
    std::istringstream in(text);
    in.imbue(std::locale::classic());
    in >> state.sent >> state.origin >> state.now >> state.id >> state.room >> state.from_init >>
        state.error;
    return state;
  }
};

}  // namespace halay::elastic
