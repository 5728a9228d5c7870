#pragma once

#include <deque>
#include <functional>

#include "runtime/core/membership.h"
#include "runtime/transport/channel.h"
#include "runtime/transport/subgroup_transport.h"

namespace halay {

/// How the members of a new subgroup learn each other's tags.
///
/// The lowest member sends a roll, and sends it again as the others answer, so all can name who is
/// missing. A meeting that has failed leaves messages behind. So an answer counts only if it
/// repeats the lowest member's tags, which no other meeting has, and the last roll only if it has
/// its receiver's.
///
/// A member may give up and come again during one meeting of the lowest, and its first attempt may
/// have taken the roll. So each reports its arrival, which voids its answer and gets it a new roll.
class SubgroupMeeting {
 public:
  /// `channel` has all ranks of `job`, which must outlive it. `departed` gives a rank that has
  /// left, if any.
  SubgroupMeeting(Channel channel, const Membership& job, std::vector<int> ranks, Duration timeout,
                  std::function<std::optional<int>()> departed);

  /// Throws as Runtime::subgroup() does.
  std::vector<SubgroupMember> hold();

 private:
  using Words = std::vector<std::int64_t>;

  // A message that is on its way in.
  struct Inbox {
    Inbox(const Channel& channel, int peer, std::size_t words);
    std::shared_ptr<Words> words;
    TransferList transfer;
  };

  void call_roll();
  void answer_roll();
  void send(int peer, const Words& words);
  std::vector<int> missing() const;
  void pause(const std::vector<int>& awaited);

  Channel channel_;
  const Membership& job_;
  std::vector<int> ranks_;
  Duration timeout_;
  std::function<std::optional<int>()> departed_;
  const int own_, lowest_, tags_ = reserve_subgroup_tags();
  const std::int64_t list_;

  // Each rank's tags or -1, and then a rank whose list is not the lowest one's or -1. So its length
  // does not depend on the list, and ranks whose lists differ still understand each other.
  Words roll_;
  std::deque<TransferList> sends_;
  Clock::time_point start_ = Clock::now();
  Duration reported_{0};
};

/// "[2, 0, 1]".
std::string format_list(const std::vector<int>& ranks);

}  // namespace halay
