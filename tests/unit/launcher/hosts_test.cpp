// Lists of hosts, and the choice of a network between them.

#include "launcher/hosts/host_list.h"

#include <random>
#include <regex>

#include "launcher/base/failure.h"
#include "launcher/base/strings.h"
#include "launcher/cli/input_file.h"
#include "launcher/hosts/network.h"
#include "runtime/core/launch_environment.h"
#include "support/text.h"
#include "tests/support/scratch.h"
#include "tests/unit/launcher/refusal.h"

namespace halay::launcher {
namespace {

using namespace std::string_literals;

std::string spelled(const std::vector<Host>& hosts) {
  StringList entries;
  for (const Host& host : hosts) entries.push_back(concat(host.name, '*', host.slots));
  return join(entries, " ");
}

std::string hosts_in(const std::string& content) {
  static const test::Scratch folder;
  return spelled(parse_hostfile(read_text(folder.write("hosts", content), "hostfile"), "hosts"));
}

TEST(Hostfile, IsReadAsPeopleSaveIt) {
  for (const std::string& content : {
           "a slots=2\nb slots=3\n"s,
           "a:2\nb:3"s,
           "\xEF\xBB\xBF"
           "a slots=2\r\n\r\nb slots=3\r\n\x1A"s,
           "a slots=2\rb slots=3\r"s,
           "# caf\xE9 x=1=2\n\n \ta\tSLOTS = 2 # two\nb Slots =3#three\n\n"s,
           "a slots=2 max_slots=4\nb MAX-SLOTS= 3\n"s,
           "a:2 max_slots=2\nb\xC2\xA0"
           "cpu=03\n"s,
           "\xFF\xFE"
           "a\0:\0"
           "2\0\r\0\n\0b\0:\0"
           "3\0"s,
       }) {
    EXPECT_EQ(hosts_in(content), "a*2 b*3") << quote(content);
  }
  EXPECT_EQ(hosts_in("a\na\nnode-1.x_y.org\n10.0.0.1:2"), "a*1 a*1 node-1.x_y.org*1 10.0.0.1*2");
  EXPECT_EQ(hosts_in("[::1]:2\n::1\nFD00:0::0002 slots=3\n[fd00::2]\nfd00::2:4"),
            "::1*2 ::1*1 fd00::2*3 fd00::2*1 fd00::2:4*1");
}

TEST(Hostfile, NamesABadLineAndWhatIsWrong) {
  for (const auto& [line, reason] : std::initializer_list<std::pair<std::string, std::string>>{
           {"a slots=0", "slots must be a whole number from 1 to 1000000, not \"0\""},
           {"a slots=x", "not \"x\""},
           {"a slots=-1", "not \"-1\""},
           {"a slots=2.5", "not \"2.5\""},
           {"a:99999999999", "not \"99999999999\""},
           {"a:", "not \"\""},
           {"a slots", "slots needs a number"},
           {"a slots=", "slots needs a number"},
           {"a slots=1=2", "not \"=\""},
           {"a:1 slots=2", "slots is given twice"},
           {"a slots=4 max_slots=2", "slots=4 is more than max_slots=2"},
           {"a b", "a line holds one host"},
           {"a gpus=2", "not \"gpus\""},
           {"slots=2", "name must come first"},
           {"me@a", "~/.ssh/config"},
           {"-oProxyCommand", "no host name"},
           {"a;b", "no host name"},
           {"$(id)", "no host name"},
           {std::string(254, 'a'), "no host name"},
           {"[a]:2", "no IPv6 address"},
           {"a:1:2", "no IPv6 address"}}) {
    const std::string text = concat("good\r\n\r\n", line, "\r\n");
    EXPECT_TRUE(refuses([&] { hosts_in(text); }, {"hosts:3: ", reason}));
  }
  EXPECT_TRUE(refuses([] { hosts_in("# none\n"); }, {"names no host"}));
}

TEST(Hostfile, MustBeTextWithinTheLimit) {
  EXPECT_EQ(hosts_in("a #" + std::string(kMostFileBytes - 3, 'x')), "a*1");
  EXPECT_TRUE(refuses([] { hosts_in(std::string(kMostFileBytes + 1, '#')); }, {"limit of 1 MiB"}));
  EXPECT_TRUE(refuses([] { read_text("/dev/zero", "hostfile"); }, {"not text"}));
  EXPECT_TRUE(refuses([] { read_text("/", "hostfile"); }, {"hostfile \"/\": Is a directory"}));
  EXPECT_TRUE(refuses([] { read_text("missing", "hostfile"); }, {"No such file"}));
  EXPECT_TRUE(refuses([] { hosts_in("a\0\n\0"s); }, {"not text"}));
}

// Whatever the input, either a line is named, or the hosts are harmless and read back the same.
TEST(Hostfile, SurvivesRandomEdits) {
  const StringList bits{"a",       "node-7", "slots", "max_slots", "=",    ":",        "::", "[",
                        "]",       "#",      " ",     "\t",        "\n",   "\r",       "0",  "2",
                        "9999999", "-",      "'",     "$(",        "\xC2", "\xC2\xA0", "\0"s};
  const std::regex harmless(R"(\w[\w.-]*|[0-9a-f:.]+)");
  std::mt19937 random(number_in("HALAY_FUZZ_SEED").value_or(1));
  int accepted = 0, refused = 0;
  for (int round = number_in("HALAY_FUZZ_ROUNDS").value_or(20'000); round > 0; --round) {
    std::string text = "a slots=2 max_slots=4 # c\n[fd00::1]:2\nb:3\nc\n";
    for (int edits = 1 + static_cast<int>(random() % 4); edits > 0; --edits) {
      text.replace(random() % (text.size() + 1), random() % 4,
                   random() % 4 == 0 ? std::string(1, static_cast<char>(random()))
                                     : bits[random() % bits.size()]);
    }
    std::vector<Host> hosts;
    try {
      hosts = parse_hostfile(text, "f");
    } catch (const Failure& failure) {
      const std::string message = failure.what();
      ASSERT_TRUE(message.starts_with("f:") || message.starts_with("f names no")) << quote(text);
      ASSERT_EQ(message.find('\n'), std::string::npos) << quote(text);
      ++refused;
      continue;
    }
    std::string clean;
    for (const Host& host : hosts) {
      ASSERT_TRUE(std::regex_match(host.name, harmless) && host.slots >= 1) << quote(text);
      clean += concat(host.name, " slots=", host.slots, '\n');
    }
    ASSERT_EQ(spelled(parse_hostfile(clean, "f")), spelled(hosts)) << quote(text);
    ++accepted;
  }
  EXPECT_GT(accepted, refused / 20);
  EXPECT_GT(refused, accepted / 20);
}

TEST(HostList, TakesTheSameEntries) {
  EXPECT_EQ(spelled(parse_host_list("a:2, b,[::1]:3,")), "a*2 b*1 ::1*3");
  EXPECT_TRUE(refuses([] { parse_host_list("a:2,-oX:1"); }, {"-H: \"-oX\" is no host name"}));
  EXPECT_TRUE(refuses([] { parse_host_list(","); }, {"names no host"}));
}

TEST(SlurmsList, IsExpanded) {
  EXPECT_EQ(join(expand_node_list("n[08-10,7],login,r[1-2]c[0,3]-ib"), " "),
            "n08 n09 n10 n7 login r1c0-ib r1c3-ib r2c0-ib r2c3-ib");
  EXPECT_TRUE(refuses([] { expand_node_list("n[1-"); }, {"not closed"}));
  EXPECT_TRUE(refuses([] { expand_node_list("n[3-1]"); }, {"no range"}));
  EXPECT_TRUE(refuses([] { expand_node_list("n[0-999]x[0-999]"); }, {"more than 100000 hosts"}));
  EXPECT_TRUE(refuses([] { expand_node_list("n;[1-2]"); }, {"no host name"}));
}

// The first host launches, and the others have reached it from their first interface.
std::string network_for(const std::vector<StringList>& hosts, const StringList& wanted = {},
                        const std::function<void(HostNetwork&)>& change_last = {}) {
  std::vector<HostNetwork> found;
  for (const StringList& interfaces : hosts) {
    HostNetwork host{concat("host", found.size()), {}, found.empty()};
    for (const std::string& text : interfaces) {
      const StringList parts = split(text, " /");
      host.interfaces.push_back({parts[0], *parse_address(parts[1]), *whole_number(parts[2])});
    }
    host.sources = {host.interfaces[0].address};
    found.push_back(host);
  }
  if (change_last) change_last(found.back());
  return join(choose_network(found, found[0].interfaces, wanted), " ");
}

TEST(Network, IsWhatAllHostsShareUnderAnyName) {
  const std::vector<StringList> hosts{
      {"eth0 10.0.1.1/23", "ib0 fd00::1/64", "docker0 172.17.0.1/16", "usb0 192.168.0.1/24"},
      {"ens3 10.0.0.2/23", "ib0 fd00::2/64", "docker0 172.17.0.1/16"}};
  EXPECT_EQ(network_for(hosts), "10.0.0.0/23 fd00::/64");
  EXPECT_EQ(
      network_for(hosts, {}, [](HostNetwork& host) { host.missed = {*parse_address("fd00::1")}; }),
      "10.0.0.0/23");
  EXPECT_EQ(network_for(hosts, {"eth0", "ens3"}), "eth0 ens3");
  EXPECT_TRUE(
      refuses([&] { network_for(hosts, {"eth0"}); }, {"host1 has no eth0", "ens3 10.0.0.2/23"}, 1));
  EXPECT_TRUE(refuses([&] { network_for(hosts, {}, [](HostNetwork& host) { host.sources = {}; }); },
                      {"no common network interface: host1 (ens3", "this host (eth0"}, 1));
}

TEST(Network, LeadsThroughRoutersIfNoSubnetIsShared) {
  EXPECT_EQ(
      network_for({{"eth0 10.1.0.5/32", "docker0 172.17.0.1/16"},
                   {"eth0 10.2.0.7/32", "docker0 172.17.0.1/16"}},
                  {}, [](HostNetwork& host) { host.missed = {*parse_address("172.17.0.1")}; }),
      "10.1.0.5/32 10.2.0.7/32");
}

}  // namespace
}  // namespace halay::launcher
