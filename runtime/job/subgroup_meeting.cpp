#include "runtime/job/subgroup_meeting.h"

#include <halay/hooks.h>

#include <map>

#include "runtime/core/log.h"
#include "support/backoff.h"
#include "support/text.h"

namespace halay {
namespace {

// A roll ends in one of these, after the odd rank.
enum RollState : std::int8_t { kOpen, kClosed };

// What a member sends as it comes, in the place of the lowest member's tags.
constexpr std::int64_t kArrival = -1;

// Members that come within this time need no roll in between.
constexpr Duration kBetweenRolls = std::chrono::milliseconds(20);

}  // namespace

std::string format_list(const std::vector<int>& ranks) {
  std::string text;
  for (const int rank : ranks) text += concat(text.empty() ? "" : ", ", rank);
  return '[' + text + ']';
}

SubgroupMeeting::Inbox::Inbox(const Channel& channel, int peer, std::size_t count)
    : words(std::make_shared<Words>(count)), transfer(channel.transport(), words) {
  transfer.add(channel.receive(peer, 0, std::as_writable_bytes(std::span(*words))));
}

SubgroupMeeting::SubgroupMeeting(Channel channel, const Membership& job, std::vector<int> ranks,
                                 Duration timeout, std::function<std::optional<int>()> departed)
    : channel_(std::move(channel)),
      job_(job),
      ranks_(std::move(ranks)),
      timeout_(timeout),
      departed_(std::move(departed)),
      own_(job.place.rank),
      lowest_(std::ranges::min(ranks_)),
      list_(static_cast<std::int64_t>(hash_of(format_list(ranks_)))),
      roll_(job.place.size + 2, -1) {}

std::vector<SubgroupMember> SubgroupMeeting::hold() {
  if (own_ == lowest_) {
    call_roll();
  } else {
    answer_roll();
  }
  if (const std::int64_t odd = roll_[job_.place.size]; odd >= 0) {
    throw Error(ErrorCode::Mismatch, concat("ranks ", lowest_, " and ", odd,
                                            " make a new group from different lists. Rank ", own_,
                                            " has ", format_list(ranks_), '.'));
  }
  std::vector<SubgroupMember> members;
  members.reserve(ranks_.size());
  for (const int rank : ranks_) members.push_back({rank, static_cast<int>(roll_[rank])});
  return members;
}

// An answer has the lowest member's tags, and then the sender's tags and list.
void SubgroupMeeting::call_roll() {
  roll_[own_] = tags_;
  const std::vector<int> others = missing();
  const auto send_roll = [&](RollState state) {
    roll_.back() = state;
    for (const int peer : others) send(peer, roll_);
  };
  send_roll(kOpen);
  std::map<int, Inbox> answers;
  Clock::time_point last_roll = start_;
  bool has_news = false;
  while (true) {
    bool has_heard = false;
    for (const int peer : others) {
      Inbox& inbox = answers.try_emplace(peer, channel_, peer, 3).first->second;
      if (!inbox.transfer.test()) continue;
      if (const Words& answer = *inbox.words; answer[0] == kArrival) {
        roll_[peer] = -1;
        send(peer, roll_);
      } else if (answer[0] == tags_) {
        roll_[peer] = answer[1];
        if (answer[2] != list_) roll_[job_.place.size] = peer;
      }
      answers.erase(peer);
      has_heard = has_news = true;
    }
    if (has_heard) continue;
    const std::vector<int> awaited = missing();
    if (awaited.empty()) break;
    if (has_news && Clock::now() - last_roll > kBetweenRolls) {
      send_roll(kOpen);
      last_roll = Clock::now();
      has_news = false;
    }
    pause(awaited);
  }
  send_roll(kClosed);
  while (!std::ranges::all_of(sends_, &TransferList::test)) pause(others);
}

void SubgroupMeeting::answer_roll() {
  send(lowest_, {kArrival, tags_, list_});
  while (roll_.back() != kClosed || roll_[own_] != tags_) {
    Inbox inbox(channel_, lowest_, roll_.size());
    while (!inbox.transfer.test()) {
      std::vector<int> awaited = roll_[own_] == tags_ ? missing() : std::vector<int>();
      pause(awaited.empty() ? std::vector{lowest_} : awaited);
    }
    const bool is_new = (*inbox.words)[lowest_] != roll_[lowest_];
    roll_ = *inbox.words;
    if (is_new && roll_.back() == kOpen) send(lowest_, {roll_[lowest_], tags_, list_});
  }
}

void SubgroupMeeting::send(int peer, const Words& words) {
  const auto sent = std::make_shared<Words>(words);
  sends_.emplace_back(channel_.transport(), sent)
      .add(channel_.send(peer, 0, std::as_bytes(std::span(*sent))));
}

std::vector<int> SubgroupMeeting::missing() const {
  std::vector<int> ranks;
  std::ranges::copy_if(ranks_, std::back_inserter(ranks),
                       [this](int rank) { return roll_[rank] < 0; });
  return ranks;
}

void SubgroupMeeting::pause(const std::vector<int>& awaited) {
  channel_.transport().check_among(awaited);
  const Duration waited = Clock::now() - start_;
  const auto describe = [&](const auto&... rest) {
    return concat("the new group of ", format_ranks(ranks_), ' ', rest..., '.');
  };
  const auto describe_wait = [&] {
    return describe("has waited ", std::chrono::floor<std::chrono::seconds>(waited).count(),
                    " s for ", job_.tree.describe(awaited));
  };
  if (waited >= timeout_)
    throw Error(ErrorCode::Timeout,
                concat(describe_wait(), kNewLine, "Giving up, as its timeout has passed."));
  const Settings& settings = job_.settings;
  if (!settings.stall_check_disable && settings.stall_check_time.count() > 0 &&
      waited - reported_ >= settings.stall_check_time) {
    log(settings.log_level, LogLevel::Warning, describe_wait());
    reported_ = waited;
  }
  if (waited > std::chrono::milliseconds(100)) {
    if (const InterruptionCheck check = interruption_check()) check();
    if (const std::optional<int> gone = departed_();
        gone && std::ranges::count(awaited, *gone) > 0) {
      throw Error(ErrorCode::RankLeft,
                  describe("needs ", job_.tree.describe({*gone}), ", which has left the job"));
    }
  }
  channel_.transport().sleep(polling_interval(waited));
}

}  // namespace halay
