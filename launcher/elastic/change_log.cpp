#include "launcher/elastic/change_log.h"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <utility>

#include "support/text.h"

namespace halay::launcher {

namespace {

constexpr std::size_t kNamedEvents = 8;

}  // namespace

void ChangeLog::note(const std::string& text) {
  events_.push_back({0, "", text, {}});
}

void ChangeLog::note(const Worker& worker, const std::string& what) {
  const elastic::Assignment& place = worker.assignment;
  const auto same = std::ranges::find_if(events_, [&](const Event& event) {
    return event.round == place.round && event.host == worker.slot.host && event.what == what;
  });
  if (same != events_.end()) {
    same->ranks.push_back(place.rank);
  } else if (events_.size() < kNamedEvents) {
    events_.push_back({place.round, worker.slot.host, what, {place.rank}});
  } else {
    ++unnamed_;
  }
}

void ChangeLog::note_halt(Duration since) {
  halted_since_ = std::min(halted_since_.value_or(since), since);
}

std::string ChangeLog::take_list() {
  StringList parts;
  for (Event& event : std::exchange(events_, {})) {
    if (event.ranks.size() > 1 && event.what.starts_with("was ")) event.what.replace(0, 3, "were");
    const std::string who = concat(format_ranks(event.ranks), " (", event.host, ") ");
    parts.push_back(event.ranks.empty() ? event.what : who + event.what);
  }
  if (unnamed_ > 0) parts.push_back(concat(std::exchange(unnamed_, 0), " more came or went"));
  return join(parts, "; ");
}

std::string ChangeLog::take_events() {
  const std::string list = take_list();
  return list.empty() ? "" : list + ". ";
}

std::optional<std::string> ChangeLog::take_resumption(int round, int size, Duration now) {
  if (!halted_since_) return std::nullopt;
  const std::chrono::duration<double> lost = now - *std::exchange(halted_since_, std::nullopt);
  return concat(take_events(), "Round ", round, " goes on with ", counted(size, "rank"), "; ",
                std::fixed, std::setprecision(2), lost.count(), " s lost.");
}

}  // namespace halay::launcher
