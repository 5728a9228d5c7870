#include "runtime/health/stall_report.h"

#include <halay/traits.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/core/key.h"
#include "support/language.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr std::string_view kWhySilent =
    "A rank that does not respond is stopped, swapped out or cut off from the network.";

std::string describe_silent(const Tree& tree, const std::vector<int>& ranks) {
  return concat(tree.describe(ranks), ranks.size() == 1 ? ", which does" : ", which do",
                " not respond");
}

struct Attendance {
  std::vector<int> present, missing, silent;
};

Attendance take_attendance(const Census& census, const Unfinished& op) {
  Attendance ranks;
  const std::uint64_t hash = hash_of(op.key);
  for (int rank = 0; rank < std::ssize(census); ++rank) {
    const std::optional<RankState>& state = census[rank];
    if (op.peer != kAnyRank && op.peer != rank &&
        !(state && std::ranges::count(state->hashes, hash) > 0))
      continue;
    if (!state) {
      ranks.silent.push_back(rank);
    } else if (std::ranges::count(state->hashes, hash) > 0) {
      ranks.present.push_back(rank);
    } else if (traits_of(op.collective).paired ||
               std::ranges::count(state->awaited_in, set_in(op.key)) > 0) {
      if (op.running) {
        ranks.present.push_back(rank);
      } else {
        ranks.missing.push_back(rank);
      }
    }
  }
  return ranks;
}

std::string describe_missing(const Tree& tree, const Census& census, const Unfinished& op) {
  const auto [present, missing, silent] = take_attendance(census, op);
  if (op.is_fetch) {
    return concat(" for the answer of ",
                  silent.empty() ? tree.describe({op.peer}) : describe_silent(tree, silent), '.');
  }
  if (missing.empty() && silent.empty()) {
    return op.running ? " although every rank has started it."
                      : " although every rank has submitted it.";
  }
  std::string text = " for ";
  if (!missing.empty()) {
    const std::string& last = census[missing.front()]->last_submitted;
    text += concat(
        tree.describe(missing),
        missing.size() == 1 ? ", which" : concat(", of which rank ", tree.in_job(missing.front())),
        census[missing.front()]->patient_call == "join()" ? " is in join()"
        : last.empty()                                    ? " has submitted nothing yet"
                                                          : " last submitted " + quote(last));
    if (tree.is_part()) text += " in the group of " + format_ranks(tree.in_job(tree.subtree(0)));
  }
  if (!silent.empty())
    text += concat(missing.empty() ? "" : ", and for ", describe_silent(tree, silent));
  return concat(text, "; ", format_ranks(tree.in_job(present)),
                present.size() == 1 ? " has it." : " have it.");
}

template <typename DescribeOp>
std::string list_pending(const Tree& tree, const RankState& state, int rank, DescribeOp describe) {
  const std::size_t count = state.hashes.size();
  std::string text = concat(tree.describe({rank}), " has ", count == 0 ? "no" : concat(count),
                            count == 1 ? " op" : " ops", " pending, and ");
  if (!state.patient_call.empty()) {
    text += concat("is in ", state.patient_call, '.');
  } else {
    text += state.is_waiting ? "is blocked in Halay." : "is in the application's own code.";
  }
  for (const Unfinished& op : state.oldest)
    text += concat(kNewLine, describe_wait(op), describe(op));
  return text;
}

}  // namespace

void RankState::add(Unfinished op) {
  hashes.push_back(hash_of(op.key));
  if (op.age == Duration::zero()) return;
  const auto place = std::ranges::upper_bound(oldest, op.age, std::greater<>(), &Unfinished::age);
  if (place == oldest.end() && oldest.size() == kMostListed) return;
  oldest.insert(place, std::move(op));
  if (oldest.size() > kMostListed) oldest.pop_back();
}

void RankState::write(Writer& out) const {
  out.put(hashes, last_submitted, patient_call, awaited_in, is_waiting, expiry, blocked.count(),
          oldest.size());
  for (const Unfinished& op : oldest)
    out.put(op.key, op.collective, op.age.count(), op.running, op.place, op.peer, op.is_fetch);
}

RankState RankState::read(Reader& in) {
  RankState state;
  in.fill(state.hashes, state.last_submitted, state.patient_call, state.awaited_in,
          state.is_waiting, state.expiry);
  state.blocked = Duration(in.get<Duration::rep>());
  state.oldest.resize(std::min(in.get<std::size_t>(), kMostListed));
  for (Unfinished& op : state.oldest) {
    Duration::rep age = 0;
    in.fill(op.key, op.collective, age, op.running, op.place, op.peer, op.is_fetch);
    op.age = Duration(age);
  }
  return state;
}

Duration longest_wait(const Census& census) {
  Duration longest{0};
  for (const std::optional<RankState>& state : census) {
    if (state && !state->oldest.empty()) longest = std::max(longest, state->oldest.front().age);
  }
  return longest;
}

std::string describe_wait(const Unfinished& op) {
  const double seconds = std::chrono::duration<double>(op.age).count();
  const double rounded = seconds < 10 ? std::floor(seconds * 10) / 10 : std::floor(seconds);
  if (op.is_fetch) return concat("fetch ", quote(op.place), " has waited ", rounded, " s");
  return concat(op.place.empty() ? format_op(op.collective, op.key)
                                 : format_op(op.collective, op.place, set_in(op.key)),
                " has waited ", rounded, " s");
}

std::string describe_stall(const Tree& tree, const Census& census) {
  // Each rank's oldest op comes before anybody's second, so that all sides of a deadlock show.
  std::vector<const Unfinished*> ops;
  for (std::size_t position = 0; position < RankState::kMostListed; ++position) {
    const auto start = static_cast<std::ptrdiff_t>(ops.size());
    for (const std::optional<RankState>& state : census) {
      if (state && position < state->oldest.size()) ops.push_back(&state->oldest[position]);
    }
    std::stable_sort(ops.begin() + start, ops.end(),
                     [](const Unfinished* a, const Unfinished* b) { return a->age > b->age; });
  }

  std::string text;
  std::set<std::string_view> listed;
  for (const Unfinished* op : ops) {
    if (listed.size() == RankState::kMostListed || !listed.insert(op->key).second) continue;
    text += concat(describe_wait(*op), describe_missing(tree, census, *op), kNewLine);
  }
  const bool crowded = std::ranges::any_of(census, [&](const std::optional<RankState>& state) {
    return state && state->hashes.size() > listed.size();
  });
  if (crowded) text += concat("More ops are waiting behind these.", kNewLine);
  if (std::ranges::all_of(census, &std::optional<RankState>::has_value)) {
    if (!ops.empty() && ops.front()->is_fetch) {
      return text +
             "That rank is alive: look for a failed link, or for a copy from its GPU that never "
             "ends.";
    }
    if (!ops.empty() && ops.front()->running) {
      return text +
             "Its data is not moving: look for a failed link or, on the GPUs, for a kernel that "
             "never ends.";
    }
    if (!ops.empty() && traits_of(ops.front()->collective).paired) {
      return text + "Each send needs a receive with the same tag on its peer, and waits for that.";
    }
    if (!ops.empty() && !ops.front()->place.empty()) return text + advise_on_call_order(kNewLine);
    return text + "Every rank must submit the same names. " +
           advise_on_early_stop(program_language(), kNewLine);
  }
  return concat(text, kWhySilent);
}

std::string describe_deadlock(const Tree& tree, const Census& census, Duration least) {
  for (const std::optional<RankState>& state : census) {
    if (!state || state->blocked < least) return {};
  }
  std::set<std::string_view> keys;
  for (const std::optional<RankState>& state : census) {
    for (const Unfinished& op : state->oldest) {
      if (keys.insert(op.key).second && take_attendance(census, op).missing.empty()) return {};
    }
  }
  if (keys.empty()) return {};
  return concat(
      "every rank is blocked, on different tensors: a deadlock, unless another thread "
      "submits what is missing.",
      kNewLine, describe_stall(tree, census));
}

std::string describe_rank(const Tree& tree, const Census& census, int rank) {
  return list_pending(tree, *census[rank], rank, [&](const Unfinished& op) {
    return op.running && op.age < std::chrono::seconds(1) ? ", and its data is moving."
                                                          : describe_missing(tree, census, op);
  });
}

std::string describe_rank_alone(const Tree& tree, const RankState& state, int rank) {
  return concat(list_pending(tree, state, rank, [](const Unfinished&) { return "."; }), kNewLine,
                "Who is missing is unknown, since ", tree.describe({0}), " does not respond.");
}

std::string describe_silence(const Tree& tree, const Census& census) {
  std::vector<int> silent;
  std::string_view call;
  for (int rank = 0; rank < tree.size(); ++rank) {
    const std::optional<RankState>& state = census[rank];
    if (!state) silent.push_back(rank);
    if (state && call.empty()) call = state->patient_call;
  }
  if (silent.empty() || call.empty()) return {};
  return concat(call, " waits for ", describe_silent(tree, silent), '.', kNewLine, kWhySilent);
}

}  // namespace halay
