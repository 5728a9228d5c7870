#include <halay/runtime.h>

#include <set>

#include "runtime/job/job_end.h"
#include "runtime/job/startup.h"
#include "runtime/job/subgroup_meeting.h"
#include "runtime/transport/threads/thread_job.h"
#include "support/text.h"

namespace halay {

std::unique_ptr<Runtime> Runtime::subgroup(const std::vector<int>& ranks,
                                           std::chrono::milliseconds timeout) {
  engine_->require_own_process();
  const Membership& job = engine_->membership();
  if (job.is_subgroup) throw Error(ErrorCode::InvalidUsage, "a subgroup has no subgroups");
  const std::set<int> sorted(ranks.begin(), ranks.end());
  if (sorted.size() != ranks.size() || !sorted.contains(job.place.rank) || *sorted.begin() < 0 ||
      *sorted.rbegin() >= job.place.size) {
    throw Error(ErrorCode::InvalidArgument,
                concat("a new group needs ranks below ", job.place.size,
                       ", each once, and among them the caller's, ", job.place.rank,
                       ". The list is ", format_list(ranks), '.'));
  }
  const auto start = [&](std::shared_ptr<Transport> transport, Membership membership) {
    auto engine =
        std::make_unique<Engine>(std::move(transport), std::move(membership), engine_->recorder());
    return std::unique_ptr<Runtime>(new Runtime(keep_until_end(std::move(engine))));
  };
  // A group of one needs nothing of the job, which the other ranks may have left.
  if (ranks.size() == 1)
    return start(threads::connect(1).front().transport, membership_among(job, ranks));

  const std::scoped_lock one_at_a_time(engine_->changes());
  std::shared_ptr<Transport> whole;
  engine_->driver().between_steps(
      [&](const Pipeline& pipeline) { whole = pipeline.context().transport; });
  if (!whole || !running()) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");

  const auto departed = [this] {
    std::optional<int> rank;
    engine_->driver().between_steps([&](Pipeline& pipeline) { rank = pipeline.departed(); });
    return rank;
  };
  const Channel channel(whole, engine_->sets().world(), Traffic::Subgroups);
  std::vector<SubgroupMember> members =
      SubgroupMeeting(channel, job, ranks, timeout, departed).hold();

  // A member may have given up just after it had answered.
  const auto deadline = std::make_shared<std::atomic<Clock::time_point>>(
      Clock::now() + std::max<Duration>(timeout, std::chrono::seconds(10)));
  Membership membership = membership_among(job, ranks);
  auto transport = make_subgroup_transport(std::move(whole), std::move(members),
                                           membership.place.rank, [deadline] {
                                             if (Clock::now() > deadline->load())
                                               throw_setup_timeout();
                                           });
  std::unique_ptr<Runtime> group = start(std::move(transport), std::move(membership));
  *deadline = Clock::time_point::max();
  return group;
}

}  // namespace halay
