#pragma once

#include <string>

namespace halay::launcher {

/// What to tell a user who has asked for the timeline `path`, when no rank has started it.
std::string explain_missing_timeline(const std::string& path, bool has_called_init,
                                     bool has_init_failed);

/// For a supervisor whose rank has sent `own` as its notice "traced". If that rank has written the
/// timeline that the notice `failed` is about, this adds the other rank's exit `code` to it.
void add_failure_to_timeline(const std::string& own, const std::string& failed, int code);

/// For halayrun as a wrapper, which becomes the program. Leaves a process behind that says so if
/// this one ends without having started the timeline `path`. Throws Failure.
void observe_timeline(const std::string& path);

}  // namespace halay::launcher
