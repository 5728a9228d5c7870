#pragma once

// A rank's connection to the process that halayrun has put above it. Thread-safe.

#include <optional>
#include <string>
#include <string_view>

#include "support/clock.h"

namespace halay {

/// These variables name an abstract socket of the type SOCK_SEQPACKET. A supervisor watches the
/// rank's waits and tells it of failures. An observer only listens.
inline constexpr const char* kSupervisorSocket = "HALAYRUN_SOCKET";
inline constexpr const char* kObserverSocket = "HALAYRUN_OBSERVER";

/// Sends halayrun a notice, if it has started this rank:
///   init                init() has begun, and waits for all ranks
///   ready               MPI runs, so this rank must finalize it before it exits
///   unready             init() has failed before that
///   error TEXT          why init() has failed
///   timeline            the timeline that the settings ask for has started
///   traced RANK END PATH a timeline has ended in order; without the text, another has begun
///   broken              MPI or NCCL has failed, perhaps only because another rank has
///   finalize, finalized MPI_Finalize waits for the other ranks, and no longer does
void tell_launcher(std::string_view kind, std::string_view text = {}) noexcept;

bool is_supervised();

/// Why the job is ending, once the supervisor's message about it has been known for `age`.
std::optional<std::string> failure_of_job(Duration age = Duration(0));

}  // namespace halay
