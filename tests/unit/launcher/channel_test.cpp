// The connections between halayrun, a supervisor and its rank.

#include <gtest/gtest.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <algorithm>
#include <future>
#include <random>

#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/channel/hub.h"
#include "launcher/channel/store_server.h"
#include "launcher/channel/uplink.h"
#include "launcher/supervise/runtime_socket.h"
#include "launcher/supervise/supervisor_config.h"
#include "tests/support/variables.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

TEST(Connection, CarriesAnyBytesInOrderWithoutBlocking) {
  auto [one, other] = socket_pair();
  Connection sender(std::move(one)), receiver(std::move(other));
  std::mt19937 random(1);
  StringList sent, received;
  for (int turn = 0; turn < 200; ++turn) {
    std::string& bytes = sent.emplace_back(random() % 4 == 0 ? random() % 100'000 : turn % 7, '\0');
    for (char& byte : bytes) byte = static_cast<char>(random());
    sender.send({Message::Kind::Out, bytes});
  }
  for (int turn = 0; turn < 10'000 && received.size() < sent.size(); ++turn) {
    sender.exchange();
    for (const Message& message : receiver.exchange()) received.push_back(message.bytes);
  }
  EXPECT_TRUE(received == sent);
}

TEST(Connection, ClosesOnTextThatIsNoMessage) {
  auto [one, other] = socket_pair();
  write_all(one.get(), "GET / HTTP/1.1\r\n");
  Connection receiver(std::move(other));
  EXPECT_TRUE(receiver.exchange().empty());
  EXPECT_FALSE(receiver.is_open());
}

class Hubs : public testing::Test {
 protected:
  // Whether a supervisor with this ticket is let in.
  bool admits(const Ticket& ticket, int rank) {
    auto attempt = std::async(std::launch::async, [&] { uplinks.emplace_back(ticket, rank, 10s); });
    while (attempt.wait_for(0s) != std::future_status::ready) {
      Poller poller;
      hub.watch(poller);
      poller.wait(5ms);
      for (const Hub::Arrival& arrival : hub.receive(poller)) heard.push_back(arrival.rank);
    }
    try {
      attempt.get();
      return true;
    } catch (const Failure&) {
      return false;
    }
  }

  Hub hub{3, /*has_other_hosts=*/false};
  std::list<Uplink> uplinks;
  std::vector<int> heard;
};

TEST_F(Hubs, AdmitOneHolderOfTheSecretForEachRank) {
  EXPECT_EQ(hub.ticket().port, "");
  Ticket wrong = hub.ticket();
  for (const std::string& secret : {std::string(), wrong.job, Hub(3, false).ticket().secret}) {
    wrong.secret = secret;
    EXPECT_FALSE(admits(wrong, 0));
  }
  EXPECT_FALSE(admits(hub.ticket(), 3));
  EXPECT_TRUE(admits(hub.ticket(), 1));
  EXPECT_FALSE(admits(hub.ticket(), 1));
  EXPECT_TRUE(admits(hub.ticket(), 0));
  EXPECT_EQ(heard, (std::vector{1, 0}));
}

TEST_F(Hubs, AdmitALaterWorkerOnlyWithTheSecretAndOnlyOnce) {
  hub.expect(7);
  Ticket wrong = hub.ticket();
  wrong.secret = wrong.job;
  EXPECT_FALSE(admits(wrong, 7));
  EXPECT_TRUE(admits(hub.ticket(), 7));
  hub.close(7);
  EXPECT_FALSE(admits(hub.ticket(), 7));
}

TEST_F(Hubs, AreNotKeptFromTheirRanksByConnectionsThatSayNothing) {
  std::vector<Descriptor> idle(100);
  for (Descriptor& each : idle) each = connect_locally(hub.ticket().local_name);
  EXPECT_TRUE(admits(hub.ticket(), 2));
}

TEST_F(Hubs, OfAnotherJobAreNotGivenTheSecret) {
  Ticket other = hub.ticket();
  other.job = "another";
  EXPECT_FALSE(admits(other, 0));
}

TEST_F(Hubs, SendAValueOfAnyLengthToThoseWhoWatchItsKey) {
  for (const int rank : {0, 1, 2}) ASSERT_TRUE(admits(hub.ticket(), rank));
  StoreServer store(hub);
  std::array<PieceCollector, 3> collectors;
  std::array<StringList, 3> seen;
  const auto run_until = [&](std::size_t values) {
    for (int turn = 0; turn < 10'000 && seen[1].size() < values; ++turn) {
      Poller poller;
      hub.watch(poller);
      poller.wait(1ms);
      for (const Hub::Arrival& arrival : hub.receive(poller)) store.take(arrival);
      std::size_t rank = 0;
      for (Uplink& uplink : uplinks) {
        for (const Message& message : uplink.receive()) {
          if (const auto whole = collectors.at(rank).take(message.bytes))
            seen.at(rank).push_back(whole->value);
        }
        ++rank;
      }
    }
  };
  std::string large(2 * Connection::kLongestMessage, '\0');
  std::ranges::generate(large, std::mt19937(1));
  const StringList values{large, "", std::string(kPieceBytes, '\n')};
  std::next(uplinks.begin())->send({"watch", "a key"});
  uplinks.back().send({"watch", "another"});
  for (std::size_t i = 0; i < values.size(); ++i) {
    for (const std::string& piece : cut_into_pieces("a key", values[i]))
      uplinks.front().send(Message{Message::Kind::Value, piece});
    run_until(i + 1);
  }
  EXPECT_TRUE(seen[1] == values);
  EXPECT_TRUE(seen[0].empty() && seen[2].empty());
  // A process that has missed the start of a value must not take the rest for all of it.
  EXPECT_FALSE(PieceCollector().take(cut_into_pieces("a key", large).back()));
}

TEST(SupervisorConfig, KeepsItsTicketWhateverFollows) {
  const SupervisorConfig config = SupervisorConfig::read(
      pack({"9.9", "job", "secret", "name", "80", pack({"10.0.0.1", "fd00::1"}), "new,field"}));
  EXPECT_EQ(config.version, "9.9");
  EXPECT_EQ(config.ticket.secret, "secret");
  EXPECT_EQ(config.ticket.addresses, (StringList{"10.0.0.1", "fd00::1"}));
}

Descriptor connect_as_runtime() {
  const std::string name = '\0' + std::string(std::getenv("HALAY_TEST_SOCKET"));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t size = sizeof(sa_family_t) + name.copy(address.sun_path, name.size());
  Descriptor own(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  EXPECT_EQ(connect(own.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  return own;
}

TEST(RuntimeSocket, HearsTheLastNoticesOfARankThatEndsWithUnreadMessages) {
  test::ScopedVariables variables;
  variables.set("HALAY_TEST_SOCKET", nullptr);
  RuntimeSocket runtime("HALAY_TEST_SOCKET", getpid());
  {
    const Descriptor own = connect_as_runtime();
    EXPECT_TRUE(runtime.receive().empty());
    runtime.send("value never read");
    write_all(own.get(), "traced t.json");
    write_all(own.get(), "finalized");
  }
  EXPECT_EQ(runtime.receive(), (std::vector<StringList>{{"traced", "t.json"}, {"finalized", ""}}));
}

TEST(RuntimeSocket, HearsOnlyItsOwnersProcesses) {
  test::ScopedVariables variables;
  variables.set("HALAY_TEST_SOCKET", nullptr);
  const pid_t stranger = spawn({"sleep", "100"}, SIGKILL, [] {});
  for (const pid_t owner : {getpid(), getppid(), stranger}) {
    RuntimeSocket runtime("HALAY_TEST_SOCKET", owner);
    const Descriptor own = connect_as_runtime();
    write_all(own.get(), "error a b");
    EXPECT_EQ(runtime.receive(), (owner == stranger ? std::vector<StringList>()
                                                    : std::vector<StringList>{{"error", "a b"}}));
    EXPECT_EQ(runtime.process(), owner == stranger ? 0 : getpid());
  }
  kill(stranger, SIGKILL);
  waitpid(stranger, nullptr, 0);
}

}  // namespace
}  // namespace halay::launcher
