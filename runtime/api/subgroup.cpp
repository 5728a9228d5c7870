// Making a subgroup. Each member tells the lowest one its list and its tags, and gets everybody's.

#include <halay/hooks.h>
#include <halay/runtime.h>

#include <set>

#include "runtime/api/job_end.h"
#include "runtime/api/startup.h"
#include "runtime/core/log.h"
#include "runtime/transport/subgroup_transport.h"
#include "support/backoff.h"
#include "support/text.h"

namespace halay {
namespace {

// Numbers that this rank exchanges with some others while a subgroup is made.
class Meeting {
 public:
  using Words = std::vector<std::int64_t>;

  Meeting(Channel channel, const Membership& job, std::string call, Duration timeout)
      : channel_(std::move(channel)), job_(job), call_(std::move(call)), timeout_(timeout) {}

  void send(const std::vector<int>& peers, const Words& words) {
    const auto sent = std::make_shared<Words>(words);
    std::map<int, TransferList> transfers;
    for (const int peer : peers) {
      transfers.try_emplace(peer, channel_.transport(), sent)
          .first->second.add(channel_.send(peer, 0, std::as_bytes(std::span(*sent))));
    }
    await(transfers);
  }

  /// `count` words from each peer, one peer after another.
  Words receive(const std::vector<int>& peers, std::size_t count) {
    const auto received = std::make_shared<Words>(peers.size() * count);
    std::map<int, TransferList> transfers;
    for (std::size_t i = 0; i < peers.size(); ++i) {
      const auto room = std::as_writable_bytes(std::span(*received).subspan(i * count, count));
      transfers.try_emplace(peers[i], channel_.transport(), received)
          .first->second.add(channel_.receive(peers[i], 0, room));
    }
    await(transfers);
    return *received;
  }

 private:
  void await(std::map<int, TransferList>& transfers) {
    const Settings& settings = job_.settings;
    while (true) {
      std::vector<int> missing;
      for (auto& [peer, transfer] : transfers) {
        if (!transfer.test()) missing.push_back(peer);
      }
      if (missing.empty()) return;
      channel_.transport().check_among(missing);
      const Duration waited = Clock::now() - start_;
      const auto describe = [&] {
        return concat(call_, " has waited ",
                      std::chrono::floor<std::chrono::seconds>(waited).count(), " s for ",
                      job_.tree.describe(missing), '.');
      };
      if (waited >= timeout_)
        throw Error(ErrorCode::Timeout,
                    concat(describe(), kNewLine, "Giving up, as its timeout has passed."));
      if (!settings.stall_check_disable && settings.stall_check_time.count() > 0 &&
          waited - reported_ >= settings.stall_check_time) {
        log(settings.log_level, LogLevel::Warning, describe());
        reported_ = waited;
      }
      if (const InterruptionCheck check = interruption_check();
          check != nullptr && waited > std::chrono::milliseconds(100))
        check();
      channel_.transport().sleep(polling_interval(waited));
    }
  }

  Channel channel_;
  const Membership& job_;
  std::string call_;
  Duration timeout_;
  Clock::time_point start_ = Clock::now();
  Duration reported_{0};
};

std::string format_list(const std::vector<int>& ranks) {
  std::string text;
  for (const int rank : ranks) text += concat(text.empty() ? "" : ", ", rank);
  return '[' + text + ']';
}

// The messages' lengths do not depend on the list, so ranks whose lists differ still understand
// each other.
std::vector<SubgroupMember> meet_members(Meeting& meeting, const std::vector<int>& ranks,
                                         const Place& place) {
  const int lowest = std::ranges::min(ranks), own_tags = reserve_subgroup_tags();
  const auto list = static_cast<std::int64_t>(hash_of(format_list(ranks)));
  // Each rank's tags, and then a rank whose list is not the lowest one's, or -1.
  Meeting::Words answer(place.size + 1, -1);
  if (place.rank == lowest) {
    std::vector<int> others = ranks;
    std::erase(others, lowest);
    const Meeting::Words theirs = meeting.receive(others, 2);
    for (std::size_t i = 0; i < others.size(); ++i) {
      answer[others[i]] = theirs[2 * i];
      if (theirs[2 * i + 1] != list) answer.back() = others[i];
    }
    answer[lowest] = own_tags;
    meeting.send(others, answer);
  } else {
    meeting.send({lowest}, {own_tags, list});
    answer = meeting.receive({lowest}, answer.size());
  }
  if (answer.back() >= 0) {
    throw Error(ErrorCode::Mismatch, concat("ranks ", lowest, " and ", answer.back(),
                                            " make a new group from different lists. Rank ",
                                            place.rank, " has ", format_list(ranks), '.'));
  }
  std::vector<SubgroupMember> members;
  members.reserve(ranks.size());
  for (const int rank : ranks) members.push_back({rank, static_cast<int>(answer[rank])});
  return members;
}

}  // namespace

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
  const std::scoped_lock one_at_a_time(engine_->changes());
  std::shared_ptr<Transport> whole;
  engine_->driver().between_steps(
      [&](const Pipeline& pipeline) { whole = pipeline.context().transport; });
  if (!whole || !running()) throw Error(ErrorCode::InvalidUsage, "the runtime has been shut down");

  Meeting meeting(Channel(whole, engine_->sets().world(), Traffic::Subgroups), job,
                  "the new group of " + format_ranks(ranks), timeout);
  std::vector<SubgroupMember> members = meet_members(meeting, ranks, job.place);
  Membership membership = membership_among(job, ranks);
  auto transport =
      make_subgroup_transport(std::move(whole), std::move(members), membership.place.rank);
  return std::unique_ptr<Runtime>(new Runtime(keep_until_end(
      std::make_unique<Engine>(std::move(transport), std::move(membership), engine_->recorder()))));
}

}  // namespace halay
