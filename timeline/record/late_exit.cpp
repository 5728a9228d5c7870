#include "timeline/record/late_exit.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <memory>

#include "timeline/record/trace_file.h"

namespace halay::timeline {
namespace {

struct ExitRequest {
  std::string path;
  int rank;
  Nanoseconds end;
  pid_t process;  // The child of a fork inherits the handler.
};

// Whoever takes it out owns it. A lock might be held by the thread that exits.
std::atomic<ExitRequest*> exit_request = nullptr;

void write_exit(int status, void* /*argument*/) {
  const std::unique_ptr<ExitRequest> request(exit_request.exchange(nullptr));
  if (!request || request->process != getpid() || (status & 0xff) == 0) return;
  append_exit(request->path, request->rank, request->end, status & 0xff);
}

}  // namespace

void append_exit(const std::string& path, int rank, Nanoseconds end, int status) {
  std::string line;
  Event(line, 'i', "EXIT", rank + 1, rank + 1)
      .add("s", "p")
      .add("ts", end)
      .end(Args().add("status", status));
  append_to_finished_trace(path, line);
}

void note_late_exit_in(const std::string& path, int rank, Nanoseconds end) {
  [[maybe_unused]] static const int registered = on_exit(write_exit, nullptr);
  delete exit_request.exchange(new ExitRequest{path, rank, end, getpid()});
}

void note_no_late_exit() {
  delete exit_request.exchange(nullptr);
}

}  // namespace halay::timeline
