#pragma once

// A rank's connection to the process that halayrun has put above it. Thread-safe.

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "support/clock.h"

namespace halay {

/// These variables name an abstract socket of the type SOCK_SEQPACKET. A supervisor watches the
/// rank's waits and tells it of failures. An observer only listens.
inline constexpr const char* kSupervisorSocket = "HALAYRUN_SOCKET";
inline constexpr const char* kObserverSocket = "HALAYRUN_OBSERVER";

/// halayrun's instructions to a supervisor. The rank does not inherit them.
inline constexpr const char* kBriefingVariable = "HALAYRUN_BRIEFING";

/// The key of the store in which halayrun lists the ranks that have exited with 0, as " 2 0".
inline constexpr const char* kExitedRanksKey = "exited";

/// A socket that does not block, or -1. `name` is the value of such a variable.
int connect_to_launcher(const std::string& name);

/// Sends halayrun a notice, if it has started this rank:
///   init                init() has begun, and waits for all ranks
///   ready               the rank has joined, and so must say "finalized" before it exits
///   unready             init() has failed before that
///   error TEXT          why init() has failed
///   timeline            the timeline that the settings ask for has started
///   traced RANK END PATH a timeline has ended in order; without the text, another has begun
///   broken              a connection has failed, perhaps only because another rank has
///   aborted             the rank closes its connections, which others may notice before its end
///   finalize            MPI_Finalize waits for the other ranks
///   finalized           it no longer does, or a rank without MPI has left in order
///   grouped             a worker of an elastic job has met ranks that its program has chosen
///   set PIECE           for halayrun's store; see support/value_pieces.h
///   watch KEY           halayrun is to send that key's value, now and after each change
/// The supervisor sends "failure TEXT" and "value PIECE".
void tell_launcher(std::string_view kind, std::string_view text = {}) noexcept;

/// The same for a notice that may not get lost. Throws Aborted without a supervisor.
void send_to_launcher(std::string_view kind, std::string_view text = {});

/// For a signal handler, once any other function here has been called.
void tell_supervisor_in_handler(std::string_view notice) noexcept;

bool is_supervised();

/// How many messages the supervisor has sent.
std::uint64_t count_news();

/// Returns after `limit`, or sooner if a message arrives that no other thread takes.
void await_news(Duration limit);

/// The nearest supervisor above this process, whatever its environment says. 0 if there is none.
pid_t find_supervisor();

/// Why the job is ending, once the supervisor's message about it has been known for `age`.
std::optional<std::string> failure_of_job(Duration age = Duration(0));

/// Throws Aborted once the job is known to have failed. A short delay lets an op finish in which
/// the failed rank has done its part.
void require_live_job();

/// A connection mostly breaks because a rank has died, and halayrun soon says which one, and how.
/// This reports the break, and waits for that news until shortly after `first_break`.
void await_cause_of_break(Clock::time_point first_break);

/// Sets a key in the store that halayrun keeps for the job. Throws Aborted without a supervisor.
void set_in_launcher(const std::string& key, const std::string& value);

/// The last value of that key that has reached this process. It does not wait for halayrun, so the
/// first call for a key finds nothing. Throws Aborted without a supervisor.
std::optional<std::string> find_in_launcher(const std::string& key);

}  // namespace halay
