#pragma once

// How halayrun and the supervisor of each rank talk. Both ways lead through mpirun, so a job needs
// no connection or secret besides MPI's own.

#include "launcher/base/strings.h"

namespace halay::launcher {

enum class Stream : char { Out = 'o', Err = 'e', Reports = 'r' };

/// A report is a line of packed words, of which the first says what it is:
///   started HOST PLACEMENT    the program is about to run
///   problem CODE TEXT         it cannot be started; the same in every version
///   note TEXT                 for the user
///   init, ready, finalize     it has entered init(), left it, and entered MPI_Finalize
///   broken                    MPI or NCCL has failed, as when a peer has died
///   aborting                  MPI will end the job after kAbortDelay
///   crashed SIGNAL            it will die after kAbortDelay, or a process that it has forked will
///   stopped, continued        by a signal
///   alive                     the heartbeat
///   ended STATUS ORDERED      as waitpid gives it, and "1" if mpirun had told the rank to end
///   killed                    the supervisor itself has died of SIGKILL; sent by its Sentinel
///   done                      this is the last frame
std::string make_report(int rank, const StringList& report);

/// `bytes` as frames, for the supervisor's standard error. mpirun mixes the ranks' output in pieces
/// of any power of two from 4 KiB, so frames of one small such size always arrive whole.
std::string make_frames(int rank, Stream stream, std::string_view bytes);

struct Chunk {
  static constexpr int kMpirun = -1;  ///< What mpirun, its daemons or ssh have printed.

  int rank;
  Stream stream;
  std::string bytes;
};

/// Takes mpirun's output apart.
class FrameReader {
 public:
  std::vector<Chunk> take(std::string_view bytes);

 private:
  std::string rest_;
};

}  // namespace halay::launcher
