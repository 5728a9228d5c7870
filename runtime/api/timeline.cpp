// The functions of halay/timeline.h.

#include <halay/runtime.h>

#include <system_error>

#include "runtime/core/settings_table.h"
#include "runtime/engine/engine.h"
#include "runtime/tracing/worker_timeline.h"
#include "support/text.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

constexpr std::size_t kLongestSpanName = 4096;

Work vote_on_timeline(Runtime& runtime, std::uint64_t vote) {
  return runtime.run({.name = std::string(kTimelineOp),
                      .signature = {.collective = Collective::Barrier},
                      .votes = {vote}});
}

bool is_first_present(int rank, std::span<const int> absent) {
  return rank == 0 || (std::ssize(absent) >= rank && absent[rank - 1] == rank - 1);
}

// See TimelineService::verdict(). It waits only briefly.
std::optional<int> await_verdict(Driver& driver) {
  std::optional<int> verdict;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(100);
  driver.drive_until([&](const Driver::Step&) {
    driver.between_steps([&](Pipeline& pipeline) { verdict = pipeline.timeline().verdict(); });
    return verdict || Clock::now() > deadline;
  });
  return verdict;
}

std::string explain_unwritable(std::string_view writer, const std::string& path, int error) {
  if (error == 0) return {};
  return concat(writer, " cannot write the timeline ", quote(path), ": ",
                std::generic_category().message(error));
}

// Returns 0 or an errno, on all ranks.
int carry_out_in_launcher(Runtime& runtime, WorkerTimeline& worker, const TimelineCommand& order,
                          bool orders) {
  const int own_error = orders ? worker.open(order.path, order.max_bytes) : 0;
  const std::uint64_t error = vote_on_timeline(runtime, own_error).tally().front();
  worker.follow();
  vote_on_timeline(runtime, 0);
  if (orders) worker.close_old();
  vote_on_timeline(runtime, 0);
  return static_cast<int>(error);
}

// Returns why the file cannot be written, or nothing.
std::string carry_out(Runtime& runtime, Engine& engine, const TimelineCommand& order) {
  engine.require_own_process();
  if (engine.membership().is_guest) {
    throw Error(ErrorCode::InvalidUsage,
                "the timeline belongs to the runtime or the process group that was started first");
  }
  if (engine.membership().likely_place) return {};  // It will join the timeline that is running.
  const std::scoped_lock changing(engine.changes());
  bool orders = false;
  {
    const Work met = vote_on_timeline(runtime, order.path.empty() ? 1 : 2);
    if (met.tally().front() == 3) {
      throw Error(ErrorCode::Mismatch,
                  "some ranks called start_timeline, and others stop_timeline");
    }
    orders = is_first_present(runtime.place().rank, met.absent());
  }
  if (WorkerTimeline* worker = timeline_of_worker(*engine.recorder())) {
    return explain_unwritable("halayrun", order.path,
                              carry_out_in_launcher(runtime, *worker, order, orders));
  }
  if (orders) {
    engine.driver().between_steps([&](Pipeline& pipeline) { pipeline.timeline().order(order); });
  }
  // Asking again and again, so that a rank that stops meanwhile is noticed as in any op.
  for (std::uint64_t verdict = 0;;) {
    if (orders) verdict = await_verdict(engine.driver()).value_or(-1) + 1;
    verdict = vote_on_timeline(runtime, verdict).tally().front();
    if (verdict == 0) continue;
    return explain_unwritable("rank 0", order.path, static_cast<int>(verdict - 1));
  }
}

}  // namespace

void Runtime::start_timeline_of_settings() {
  if (engine_->membership().is_guest) return;
  const std::string& path = settings().timeline;
  std::string problem;
  if (WorkerTimeline* worker = timeline_of_worker(*engine_->recorder())) {
    problem = explain_unwritable("halayrun", path, worker->begin_round(engine_->membership()));
  } else if (!path.empty()) {
    problem = carry_out(*this, *engine_, {path, settings().timeline_max_bytes, true});
  }
  if (problem.empty()) return;
  shutdown();
  throw Error(ErrorCode::InvalidSetting, problem);
}

void Runtime::start_timeline(const std::string& path, const TimelineOptions& options) {
  const auto refuse = [](const auto&... reason) {
    throw Error(ErrorCode::InvalidArgument, concat("start_timeline: ", reason...));
  };
  const std::size_t max_bytes = options.max_bytes.value_or(settings().timeline_max_bytes);
  if (path.empty() || path.find('\0') != std::string::npos) refuse(quote(path), " is no path");
  if (max_bytes < kLeastTimelineBytes) refuse("max_bytes must be at least ", kLeastTimelineBytes);
  const std::string problem =
      carry_out(*this, *engine_, {path, std::min(max_bytes, kMostTimelineBytes)});
  if (!problem.empty()) refuse(problem);
}

void Runtime::stop_timeline() {
  carry_out(*this, *engine_, {});
}

void start_timeline(const std::string& path, const TimelineOptions& options) {
  runtime().start_timeline(path, options);
}

void stop_timeline() {
  runtime().stop_timeline();
}

void mark_step() {
  timeline::end_step(timeline::StepEnd::Marked);
}

Span::Span(std::string_view name) {
  if (!timeline::records_stages()) return;
  name_ = name.substr(0, kLongestSpanName);
  const timeline::Progress now = timeline::progress_now();
  begin_ = now.time;
  steps_ = now.steps;
  changes_ = now.changes;
}

void Span::end() {
  if (name_) timeline::record_span(*name_, {begin_, steps_, changes_});
  name_.reset();
}

}  // namespace halay
