#include "runtime/job/subgroup_meeting.h"

#include <gtest/gtest.h>

#include <future>

#include "runtime/transport/threads/thread_job.h"

namespace halay {
namespace {

// The ranks' timeouts do not end together, so a second attempt may meet another rank's first.
TEST(SubgroupMeeting, TakesAMemberThatHasGivenUpAndComesAgain) {
  const auto connections = threads::connect(3);
  // A meeting asks `departed` whenever it has waited for a while, which lets the test order them.
  const auto meet = [&](int rank, const std::function<std::optional<int>()>& departed) {
    Membership job{.settings = {},
                   .tree = Tree({0, 0, 0}, {"host"}),
                   .place = {},
                   .host_name = "host",
                   .machine = 0,
                   .cores = 1};
    job.place.rank = rank;
    job.place.size = 3;
    const Channel channel(connections[rank].transport, *Group::world(rank, 3), Traffic::Subgroups);
    std::vector<int> tags;
    for (const auto& [member, its_tags] :
         SubgroupMeeting(channel, job, {0, 1, 2}, std::chrono::seconds(20), departed).hold())
      tags.push_back(its_tags);
    return tags;
  };
  const auto nobody = [] { return std::optional<int>(); };

  auto lowest = std::async(std::launch::async, meet, 0, nobody);
  // Rank 1 waits for rank 2 only after the lowest has taken its answer.
  EXPECT_THROW(meet(1, [] { return 2; }), Error);
  std::future<std::vector<int>> last;
  const std::vector<int> tags = meet(1, [&] {
    if (!last.valid()) last = std::async(std::launch::async, meet, 2, nobody);
    return nobody();
  });
  EXPECT_EQ(lowest.get(), tags);
  EXPECT_EQ(last.get(), tags);
}

}  // namespace
}  // namespace halay
