#pragma once

// Other processes of this host, as /proc shows them.

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace halay {

/// The file /proc/PID/NAME, or nothing.
std::string process_file(pid_t pid, const char* name);

/// A variable as the process was started with it, or nothing.
std::string process_variable(pid_t pid, std::string_view name);

struct OpenFile {
  std::string target;  ///< As /proc names it, such as "pipe:[123]".
  bool is_writable;
};

std::vector<OpenFile> open_files_of(pid_t pid);

struct ProcessStatus {
  char state = 'X';  ///< As ps shows it.
  pid_t parent = 0;
  bool is_fork = false;  ///< It has not started a program of its own.

  bool is_alive() const { return state != 'X' && state != 'Z'; }
  bool is_stopped() const { return state == 'T' || state == 't'; }
};

ProcessStatus status_of(pid_t pid);

/// Whether `signal` is in a mask of /proc/PID/status: "SigCgt" has those with a handler, "SigIgn"
/// the ignored ones, and "ShdPnd" those that wait while they are blocked.
bool has_signal(pid_t pid, const std::string& mask, int signal);

/// The process's parent, that one's parent, and so on.
std::vector<pid_t> ancestors_of(pid_t pid);

/// The living processes below `ancestor`, parents first.
std::vector<pid_t> descendants_of(pid_t ancestor);

}  // namespace halay
