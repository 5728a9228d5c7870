#pragma once

#include <deque>
#include <future>

#include "runtime/core/membership.h"
#include "runtime/core/wire.h"
#include "support/clock.h"
#include "timeline/record/link.h"
#include "timeline/record/recorder.h"
#include "timeline/record/scheduler.h"
#include "timeline/record/trace_file.h"

namespace halay {

struct TimelineCommand {
  std::string path;  ///< Empty for a stop.
  std::size_t max_bytes = 0;
  bool at_init = false;
};

/// Starts and stops the recorders of all ranks, keeps their clocks aligned, and carries their lines
/// to rank 0's file. It works by messages alone, so it also serves ranks that have joined. Only the
/// engine's driver calls it, and only the end of a job waits for the disk.
///
/// For an order, rank 0 stops all ranks, closes the old file, opens the new one, starts all ranks
/// and gives its verdict. Other hosts start through their leaders, which first find the origin.
///
/// In an elastic job it only tells the WorkerTimeline of the round's end.
class TimelineService {
 public:
  using Send = std::function<void(int to, std::string_view bytes)>;

  /// `membership` must outlive it.
  TimelineService(const Membership& membership, std::shared_ptr<timeline::Recorder> recorder,
                  Send send);

  /// No other order may be under way on any rank.
  void order(const TimelineCommand& order);

  /// Once the order has been carried out: 0, or the errno for its file.
  std::optional<int> verdict() const { return verdict_; }

  void receive(int from, std::string_view bytes);

  /// False if nothing could be done.
  bool progress() { return next_file_.valid() && take_next_file(); }
  bool needs_polling() const { return !verdict_ || next_file_.valid(); }

  /// Call several times a second.
  void tick();

  /// Ends the recording, and sends what is left unless `send` is false. It sends nothing later.
  void finish(std::string_view reason, bool send);

  /// On rank 0: writes what is left, and ignores all that comes later.
  void close_file();

 private:
  enum class Tag : std::uint8_t {
    Lines,
    Full,
    Order,
    Stop,
    Start,
    Done,
    Verdict,
    Ping,
    Pong,
    Origin
  };

  template <typename... Values>
  void tell(int to, const Values&... values);
  void handle(int from, std::string_view bytes);
  void read_own_mail();
  void count_done();
  bool take_next_file();
  void start_hosts();
  void receive_start(Reader& in);
  void receive_pong(Reader& in);
  void ping();
  void spread_origin(Clock::time_point origin);
  void receive_origin(Reader& in);
  void stop(std::string_view reason);
  void ship();

  const Membership& membership_;
  std::shared_ptr<timeline::Recorder> recorder_;
  Send send_;
  std::deque<std::string> own_mail_;  // Empty between calls.
  std::optional<int> verdict_ = 0;
  TimelineCommand order_;  // The last one, as far as this rank needs to know it.
  std::string file_path_;  // Absolute, on rank 0's host.
  std::optional<timeline::SchedulerSampler> scheduler_;  // While it records.
  std::optional<timeline::LinkFinder> link_;             // Likewise, in a job of several hosts.
  bool said_full_ = false;
  bool finished_ = false;

  // On the leaders of other hosts.
  std::optional<timeline::OriginFinder> finder_;
  bool pinging_ = false;

  // On rank 0.
  int orderer_ = 0;
  int awaited_ = 0;  // Ranks that have yet to stop or to start.
  bool starting_ = false;
  bool warned_ = false;
  Clock::time_point origin_;
  std::unique_ptr<timeline::TraceFile> file_;
  std::future<std::unique_ptr<timeline::TraceFile>> next_file_;
};

}  // namespace halay
