#pragma once

namespace halay {

/// Marks the calling thread as inside an engine, for a signal handler that may take it over.
class CallInProgress {
 public:
  CallInProgress() { ++depth(); }
  CallInProgress(const CallInProgress&) = delete;
  CallInProgress& operator=(const CallInProgress&) = delete;
  ~CallInProgress() { --depth(); }

  static bool exists() { return depth() > 0; }

 private:
  static int& depth() {
    thread_local int calls = 0;
    return calls;
  }
};

}  // namespace halay
