#pragma once

#include <functional>
#include <vector>

#include "launcher/base/strings.h"

namespace halay::launcher {

/// What halayrun knows of a rank. Times count from the job's start.
struct RankState {
  enum class Stage { NotStarted, Started, InInit, Ready, InFinalize, Finalized };
  /// Without MPI: whether its host's daemon has reported the supervisor's end, or is out of reach.
  enum class Daemon { Silent, HasReported, Lost };

  std::string host;
  std::string machine{};  ///< What the host calls itself.
  Stage stage = Stage::NotStarted;
  Duration stage_since{0};
  int inits = 0;
  std::string init_error{};
  std::string traced{};  ///< The text of that notice.
  std::optional<Duration> stopped_since{};
  bool is_broken = false;  ///< A connection has failed in it, perhaps by another's end.
  bool has_ended = false;
  bool left_cleanly = false;

  // Of its supervisor.
  bool is_connected = false;
  bool is_dismissed = false;
  bool is_done = false;  ///< It has sent all, or will never be heard again.
  bool is_lost = false;
  Daemon daemon = Daemon::Silent;
  Duration last_heard{0}, last_knock{0};

  bool has_ever_connected() const { return is_connected || is_done; }
  bool is_running() const { return is_connected && !has_ended && !is_done; }
  bool has_skipped_init() const { return left_cleanly && stage == Stage::Started; }
};

using RankStates = std::vector<RankState>;

/// "rank 2 (node1)"
std::string name_rank(const RankStates& ranks, int rank);

/// "rank 0 (node0), ranks 2-3 (node1)", or nothing.
std::string name_ranks(const RankStates& ranks,
                       const std::function<bool(const RankState&)>& is_meant);

}  // namespace halay::launcher
