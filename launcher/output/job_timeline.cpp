#include "launcher/output/job_timeline.h"

#include <algorithm>
#include <sstream>
#include <system_error>
#include <utility>

#include "support/text.h"

namespace halay::launcher {

using timeline::kLauncherPid;

void JobTimeline::Trace::append(const std::string& lines) {
  room -= std::ssize(lines);
  file->append(lines);
}

void JobTimeline::Trace::mark(std::string_view name, const timeline::Args& args) {
  std::string line;
  timeline::Event(line, 'i', name, kLauncherPid, kLauncherPid)
      .add("s", "p")
      .add("ts", Clock::now() - origin)
      .end(args);
  append(line);
}

std::optional<std::string> JobTimeline::take(int worker, const std::string& message) {
  constexpr std::string_view kLines = "lines ";
  if (message.starts_with(kLines)) {
    shipments_[worker].append(message, kLines.size());
    return std::nullopt;
  }
  elastic::TimelineState state;
  std::string kind, rest;
  std::int64_t number = 0;
  std::istringstream fields(message);
  std::getline((fields >> kind >> state.sent >> number).ignore(), rest, '\0');
  if (kind == "ping") end_shipment(worker, static_cast<int>(number), rest == "1");
  if (kind == "open") state.error = open(rest, number, /*from_init=*/false);
  if (kind == "close") replaced_.reset();
  if (kind == "want" && !has_timeline_of_settings_) {
    state.error = open(rest, number, /*from_init=*/true);
    has_timeline_of_settings_ = state.error == 0;
  }
  if (running_) {
    state.origin = running_->origin.time_since_epoch().count();
    state.now = (Clock::now() - running_->origin).count();
    state.id = running_->id;
    state.room = std::max<std::int64_t>(running_->room, 0) / size_;
    state.from_init = running_->from_init;
  }
  return state.encode();
}

void JobTimeline::end_shipment(int worker, int id, bool is_full) {
  const std::string lines = std::exchange(shipments_[worker], {});
  std::optional<Trace>& trace = running_ && running_->id == id ? running_ : replaced_;
  if (!trace || trace->id != id) return;
  trace->append(lines);
  if (!is_full || std::exchange(trace->is_full, true)) return;
  warn(
      "the timeline is full, and from now on gets only the marks of rounds. Record fewer steps "
      "with start_timeline(), or raise HALAY_TIMELINE_MAX_BYTES.");
}

int JobTimeline::open(const std::string& path, std::int64_t max_bytes, bool from_init) {
  // Each round runs the training function from its start, and so repeats a start_timeline() there.
  if (running_ && running_->path == path) return 0;
  if (running_) running_->mark("TIMELINE_END", timeline::Args().add("reason", "stop"));
  replaced_ = std::exchange(running_, std::nullopt);
  if (path.empty()) return 0;

  Trace trace{.id = ++traces_, .path = path, .room = max_bytes, .from_init = from_init};
  try {
    trace.file = std::make_unique<timeline::TraceFile>(path, [this, path](const std::string& why) {
      warn(concat("cannot write the timeline ", quote(path), ": ", why,
                  ". The job goes on without it."));
    });
  } catch (const std::system_error& error) {
    return error.code().value();
  }
  std::string lines;
  timeline::Event(lines, 'M', "process_name", kLauncherPid, kLauncherPid)
      .end(timeline::Args().add("name", "halayrun").add("halay_format", timeline::kElasticFormat));
  timeline::Event(lines, 'M', "process_sort_index", kLauncherPid, kLauncherPid)
      .end(timeline::Args().add("sort_index", -1));
  trace.append(lines);
  trace.mark("ROUND", round_mark_);
  running_ = std::move(trace);
  return 0;
}

void JobTimeline::note_assignment(int worker, const elastic::Assignment& assignment) {
  if (assignment.status != elastic::Assignment::Status::Member) return;
  if (assignment.round == round_ && failure_.empty()) failure_ = assignment.failure;
  if (assignment.round <= round_) return;
  forming_[assignment.rank] = worker;
  if (std::ssize(forming_) < assignment.size) return;

  timeline::List workers;
  for (const auto& [rank, member] : std::exchange(forming_, {})) workers.add(member);
  round_ = assignment.round;
  size_ = assignment.size;
  round_mark_ = {};
  round_mark_.add("round", round_).add("workers", workers);
  round_mark_.add("cause", std::exchange(failure_, assignment.failure));
  round_mark_.add("departures", std::exchange(departures_, {}));
  if (running_) running_->mark("ROUND", round_mark_);
}

void JobTimeline::note_line(const std::string& text) {
  if (running_ && !running_->is_full) running_->mark("MESSAGE", timeline::Args().add("text", text));
}

void JobTimeline::end(int code, const std::string& text) {
  timeline::Args args;
  args.add("reason", code == 0 ? "shutdown" : "error").add("status", code).add("text", text);
  if (running_) running_->mark("TIMELINE_END", args);
  running_.reset();
  replaced_.reset();
}

void JobTimeline::warn(const std::string& text) {
  const std::scoped_lock lock(mutex_);
  messages_.push_back(text);
}

StringList JobTimeline::take_messages() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(messages_, {});
}

}  // namespace halay::launcher
