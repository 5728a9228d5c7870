#pragma once

// What a test worker tells the tests, and the faults that they order. The log has these lines:
//   start WORKER PID SLOT ROUND WEIGHTS SAMPLES HOST   after init(). ROUND is 0 on standby.
//   resume ROUND RANK SIZE SLOT STEPS HASH             after a sync
//   step ROUND STEPS PARENT RANK EPOCH SAMPLE...       before a step. PARENT is the last one's
//   round. commit ROUND STEPS                                 after a save failure ROUND REASON
//   done ROUND RANK SIZE STEPS PARENT HASH
//   dismissed

#include <fcntl.h>
#include <halay/rounds.h>
#include <halay/runtime.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>

#include "support/environment.h"
#include "support/text.h"

namespace halay::test {

inline void act_out(const std::string& action) {
  if (action == "kill") kill(getpid(), SIGKILL);
  if (action == "stop") kill(getpid(), SIGSTOP);
  if (action == "term") kill(getpid(), SIGTERM);
  if (action == "exit") std::exit(3);
  if (action == "throw") throw std::runtime_error("the program has failed on purpose");
  if (action == "abort") throw Error(ErrorCode::Aborted, "an op has failed on purpose");
  while (action == "hang") pause();
}

class WorkerLog {
 public:
  /// After init(). Without a folder, it only prints.
  explicit WorkerLog(const std::string& folder) : fault_file_(concat(folder, "/fault-", worker_)) {
    if (folder.empty()) return;
    file_ = open(concat(folder, "/worker-", worker_, ".log").c_str(),
                 O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  }

  const std::string& worker() const { return worker_; }

  template <typename... Values>
  void say(std::string_view kind, const Values&... values) const {
    const std::string line = (std::string(kind) + ... + concat(' ', values)) + '\n';
    const bool is_frequent = kind == "step" || kind == "commit";
    if (file_ < 0 || !is_frequent) std::cout << line << std::flush;
    if (file_ >= 0 && write(file_, line.data(), line.size()) != std::ssize(line))
      throw std::runtime_error("the log cannot be written");
  }

  /// Acts if the folder has a fault for this point. A test may withdraw it by removing its file.
  void take_fault(std::string_view point) const {
    std::string where, action;
    if (file_ < 0 || !(std::ifstream(fault_file_) >> where >> action) || where != point) return;
    if (unlink(fault_file_.c_str()) == 0) act_out(action);
  }

 private:
  const std::string worker_ =
      elastic::is_elastic_job() ? variable("HALAYRUN_WORKER") : std::to_string(rank());
  const std::string fault_file_;
  int file_ = -1;
};

}  // namespace halay::test
