#pragma once

// What a rank can find out about the job's other processes on its host, without MPI.

#include <string>
#include <string_view>
#include <vector>

namespace halay {

/// While it lives, other processes of the host can see that this one is in `call`. It is an open
/// file of that name, which programs do not inherit.
class CallMark {
 public:
  explicit CallMark(std::string_view call);
  CallMark(const CallMark&) = delete;
  CallMark& operator=(const CallMark&) = delete;
  ~CallMark();

  /// Leaves it for as long as the process lives.
  void keep() { file_ = -1; }

 private:
  int file_;
};

struct LocalRank {
  int rank;
  bool is_in_call = false;
  bool is_stopped = false;
};

/// The living ranks that this one's launcher has started on this host, in order.
std::vector<LocalRank> find_local_ranks(std::string_view call);

/// Declares that this process is the rank which its environment describes. In a job without MPI,
/// `announced` tells the ranks apart.
void claim_rank(const std::string& announced = {});

/// Whether this process has only inherited that environment, from one that has claimed the rank.
bool is_started_by_a_rank(const std::string& announced = {});

}  // namespace halay
