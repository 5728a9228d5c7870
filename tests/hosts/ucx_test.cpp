// Jobs on several hosts that no MPI launcher has started. Debian's Open MPI stands for Debian's
// UCX here.

#include <csignal>

#include "support/text.h"
#include "tests/hosts/testbed.h"

namespace halay::test {
namespace {

class WithoutMpi : public Testbed {
 protected:
  void SetUp() override {
    require(HALAY_WITH_UCX, "a build with UCX");
    if (!IsSkipped() && !HasFailure()) Testbed::SetUp();
  }

  // Ranks 0 and 2 are on the first host, and rank 1 is on the second.
  std::list<Job> start(const std::string& name, const std::string& milliseconds = "20000") const {
    const char* ucx = GetParam().mpirun == HALAY_MPIRUN ? "" : HALAY_DEBIAN_FOLDER "/libucp.so.0";
    std::list<Job> ranks;
    for (int rank = 0; rank < 3; ++rank) {
      ranks.emplace_back(
          on_host(1 + rank % 2, {"env", concat("HALAY_UCX_LIBRARY=", ucx), GetParam().scenario,
                                 name, folder / "store", std::to_string(rank), "3", milliseconds}));
    }
    return ranks;
  }
};

TEST_P(WithoutMpi, UsesTheNetworkAndNoticesARankThatIsKilled) {
  shell("mount -o remount,size=16k /dev/shm");
  for (Job& job : start("store-again")) {
    EXPECT_TRUE(succeeds(job, {"of 3 on ucx over ucx without MPI sum 6", "as before"}));
    EXPECT_EQ(job.count("UCX") + job.count("inherit"), 0) << job.output();
  }
  shell("mount -o remount,size=256m /dev/shm");
  std::list<Job> ranks = start("store-loop");
  for (Job& job : ranks) job.await("of 3 on shm+ucx over ucx without MPI sum 6");
  EXPECT_GT(std::stol(shell("ip netns exec testhost2 cat /sys/class/net/eth0/statistics/tx_bytes")),
            400'000);
  kill(std::next(ranks.begin())->pid(), SIGKILL);
  for (Job* survivor : {&ranks.front(), &ranks.back()}) {
    EXPECT_TRUE(succeeds(*survivor, {"the loop caught", "rank 1 (testhost2) is lost"}));
  }
  EXPECT_TRUE(nothing_is_left());
}

TEST_P(WithoutMpi, GivesUpOnAHostThatDropsEveryPacket) {
  shell("ip -n testhost1 neighbour replace 10.77.0.2 lladdr 02:00:00:00:00:09 dev eth0");
  for (Job& job : start("store-hello", "3000")) {
    EXPECT_TRUE(succeeds(job, {"the start caught", "UCX_NET_DEVICES"}));
  }
}

INSTANTIATE_TEST_SUITE_P(Hosts, WithoutMpi, testing::ValuesIn(all_mpis()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace halay::test
