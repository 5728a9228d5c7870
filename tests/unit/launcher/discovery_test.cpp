#include "launcher/hosts/discovery.h"

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <functional>

#include "tests/support/scratch.h"
#include "tests/unit/launcher/refusal.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;
using HostVector = std::vector<Host>;

TEST(DiscoveredHosts, AreTheSameHoweverTheLinesAreWritten) {
  using namespace std::string_literals;
  for (const std::string& bytes :
       {"a:2\nb:4\n"s, "\n a:2 \n\n\tb"s, "\xEF\xBB\xBF"s + "a:2\r\nb:4\r\n\r\n",
        "a:2\nb\nA:2\nb:4\n"s, "# now\na slots=2\nb\n"s, "\xFF\xFE"s + "a\0:\0002\0\n\0b\0"s}) {
    EXPECT_EQ(parse_discovered_hosts(bytes, 4), (HostVector{{"a", 2}, {"b", 4}})) << bytes;
  }
  EXPECT_TRUE(refuses([] { parse_discovered_hosts("a:1\nNo pods found", 1); }, {"line 2: "}));
  EXPECT_TRUE(refuses([] { parse_discovered_hosts("Unauthorized", {}); }, {"--slots-per-host"}));
  EXPECT_TRUE(refuses([] { parse_discovered_hosts("a:1\na:2", 1); }, {"both 1 and 2 slots"}));
  EXPECT_TRUE(refuses([] { parse_discovered_hosts("a\0"s, 1); }, {"not text"}));
}

// The scripts are real, and the time is made up: it stands still while one runs.
class DiscoveryScript : public testing::Test {
 protected:
  // False if that takes 20 s.
  bool advance_until(const std::function<bool()>& is_done) {
    for (const Clock::time_point limit = Clock::now() + 20s; Clock::now() < limit;) {
      changes += discovery.advance(now) ? 1 : 0;
      if (is_done()) return true;
      Poller poller;
      discovery.watch(poller);
      poller.wait(2ms);
    }
    return false;
  }

  static bool has_child() {
    siginfo_t child{};
    return waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0;
  }

  // The messages of one whole run.
  std::string run(const std::string& script) {
    folder.write("script", script);
    now += 1s;
    discovery.advance(now);
    EXPECT_TRUE(has_child());
    EXPECT_TRUE(advance_until([] { return !has_child(); }));
    return join(discovery.take_messages(), "\n");
  }

  void write_hanging_script() const {
    folder.write("script", "sleep 60 & echo $! >" + folder / "pid" + "; echo b:1; wait");
  }

  // The folder in /proc of what that script has started.
  std::string await_sleeper() const {
    std::string pid;
    for (const Clock::time_point limit = Clock::now() + 20s; pid.empty() && Clock::now() < limit;) {
      usleep(1000);
      pid = test::read_file(folder / "pid");
    }
    std::filesystem::remove(folder / "pid");
    return "/proc/" + split(pid, "\n").at(0);
  }

  static bool ends(const std::string& process) {
    for (const Clock::time_point limit = Clock::now() + 20s; Clock::now() < limit; usleep(1000)) {
      if (test::read_file(process + "/statm").find_first_not_of("0 \n") == std::string::npos)
        return true;  // A zombie has no memory.
    }
    return false;
  }

  test::Scratch folder;
  std::string command = "sh " + folder / "script";
  Discovery discovery{command, std::nullopt, 30s};
  Clock::time_point now = Clock::now();
  int changes = 0;
};

TEST_F(DiscoveryScript, RunsAgainASecondAfterItHasEnded) {
  EXPECT_EQ(run("echo a:2; echo a warning >&2"), "");
  EXPECT_EQ(discovery.hosts(), (HostVector{{"a", 2}}));
  discovery.advance(now + 999ms);
  EXPECT_FALSE(has_child());
  EXPECT_EQ(run("echo a:2"), "");
  EXPECT_EQ(changes, 1);
  EXPECT_EQ(run("echo a:2; (sleep 0.05; echo b:1) &"), "");
  EXPECT_EQ(discovery.hosts(), (HostVector{{"a", 2}, {"b", 1}}));
  EXPECT_EQ(changes, 2);
}

TEST_F(DiscoveryScript, ChangesNothingByABadRunAndIsReportedOnce) {
  EXPECT_TRUE(test::mentions(run("exit 1"), {"No host is known yet"}));
  EXPECT_TRUE(test::mentions(run("echo a:2"), {"works again, and names 1 host."}));
  for (const auto& [script, message] : std::initializer_list<std::pair<std::string, std::string>>{
           {"echo b:1; echo down $$ >&2; exit 3", "exited with code 3, after \"down "},
           {"echo b:1; kill -9 $$", "exited with code 137"},
           {"no-such-command", "exited with code 127"},
           {"echo b:1; echo '<html>'", "line 2: \"<html>\" is no host name"},
           {R"(printf '\r\n\n')", "printed no host"},
           {"yes b:1", "more than 1 MiB"},
           {"yes >&2", "more than 1 MiB"}}) {
    now += 1min;
    EXPECT_TRUE(test::mentions(run(script), {message, "The hosts stay as they are"}));
    EXPECT_EQ(run(script), "");
    EXPECT_EQ(discovery.hosts(), (HostVector{{"a", 2}}));
    EXPECT_TRUE(test::mentions(run("echo a:2"), {"works again"}));
  }
  EXPECT_EQ(changes, 1);
}

TEST_F(DiscoveryScript, ThatFailsEveryOtherTimeDoesNotFillTheLog) {
  int messages = 0;
  for (int i = 0; i < 20; ++i) messages += run(i % 2 == 0 ? "exit 1" : "echo a:1").empty() ? 0 : 1;
  EXPECT_EQ(messages, 6);
  now += 1min;
  EXPECT_TRUE(test::mentions(run("exit 1"), {"exited with code 1"}));
}

TEST_F(DiscoveryScript, ThatCannotRunAtFirstEndsTheJob) {
  EXPECT_TRUE(refuses([&] { run("./missing.sh"); }, {"cannot run the discovery", "missing.sh"}));
}

TEST_F(DiscoveryScript, ThatHangsIsKilledWithItsChildren) {
  write_hanging_script();
  discovery.advance(now);
  const std::string sleeper = await_sleeper();
  discovery.advance(now + 29s);
  EXPECT_TRUE(has_child());
  discovery.advance(now + 30s);
  EXPECT_TRUE(test::mentions(join(discovery.take_messages(), ""), {"did not end within 30 s"}));
  EXPECT_TRUE(discovery.hosts().empty());
  EXPECT_TRUE(ends(sleeper));
}

TEST_F(DiscoveryScript, DoesNotOutliveAKilledLauncher) {
  write_hanging_script();
  const pid_t launcher = fork();
  ASSERT_GE(launcher, 0);
  if (launcher == 0) {
    discovery.advance(now);
    sleep(60);
    _exit(0);
  }
  const std::string sleeper = await_sleeper();
  kill(launcher, SIGKILL);
  waitpid(launcher, nullptr, 0);
  EXPECT_TRUE(ends(sleeper));
}

}  // namespace
}  // namespace halay::launcher
