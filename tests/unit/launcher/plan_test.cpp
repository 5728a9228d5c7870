// From halayrun's command line and config file to the command for mpirun.

#include "launcher/base/strings.h"
#include "launcher/cli/horovod_flags.h"
#include "launcher/spawn/mpirun/command.h"
#include "launcher/spawn/mpirun/mpi_args.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/settings_table.h"
#include "support/environment.h"
#include "tests/support/scratch.h"
#include "tests/support/variables.h"
#include "tests/unit/launcher/refusal.h"

namespace halay::launcher {
namespace {

using test::mentions;

class Launch : public testing::Test {
 protected:
  Launch() {
    for (const auto& [name, value] : environment()) {
      if (name.starts_with("SLURM_") || name.find("_MCA_") == 4) variables.set(name, nullptr);
    }
  }

  static Options options(const std::string& line) {
    return *parse_options(split_like_shell(line, "the test"));
  }

  static Plan plan(const std::string& line, int version = 5) {
    return make_plan(options(line), {"mpirun", version});
  }

  static std::string describe(const Plan& plan) {
    return describe_ranks(plan) + with_settings(plan, plan.command);
  }

  static std::string ranks(const std::string& line) { return join(plan(line).host_of_rank, " "); }

  static testing::AssertionResult is_refused(const std::string& line,
                                             std::initializer_list<std::string_view> parts) {
    return refuses([&] { plan(line); }, parts);
  }

  std::string config(const std::string& text) const {
    return "-np 1 --config-file " + folder.write("c.yaml", text);
  }

  test::ScopedVariables variables;
  test::Scratch folder;
};

TEST_F(Launch, TakesTheGracePeriodFromAFlagOrAVariable) {
  variables.set("HALAY_GRACE_PERIOD", nullptr);
  EXPECT_EQ(options("-np 1 x").grace_period, std::chrono::seconds(30));
  variables.set("HALAY_GRACE_PERIOD", "0.5");
  EXPECT_EQ(options("-np 1 x").grace_period, std::chrono::milliseconds(500));
  EXPECT_EQ(options("-np 1 --grace-period 0 x").grace_period, Duration(0));
  for (const std::string bad : {"-1", "soon", "nan", "1e9"})
    EXPECT_TRUE(is_refused("-np 1 --grace-period " + bad + " x", {"--grace-period"}));
}

TEST_F(Launch, TakesHorovodrunsFlags) {
  const Options given = options(
      "--num-proc=2 --fusion-threshold-mb 4096 --cache-capacity 0 --timeline-filename /t.json "
      "--no-stall-check --stall-check-warning-time-seconds 5 --stall-check-shutdown-time-seconds 9 "
      "--log-level DEBUG --tcp --mpi -p2222 -i 'my key' --network-interfaces a,b "
      "--network-interface c --start-timeout 7 -prefix-timestamp --mpi-args= python -u --verbose");
  EXPECT_EQ(given.settings, (Variables{{"HALAY_FUSION_THRESHOLD", "4294967296"},
                                       {"HALAY_CACHE_CAPACITY", "0"},
                                       {"HALAY_TIMELINE", "/t.json"},
                                       {"HALAY_STALL_CHECK_DISABLE", "1"},
                                       {"HALAY_STALL_CHECK_TIME_SECONDS", "5"},
                                       {"HALAY_STALL_SHUTDOWN_TIME_SECONDS", "9"},
                                       {"HALAY_LOG_LEVEL", "DEBUG"},
                                       {"NCCL_IB_DISABLE", "1"}}));
  EXPECT_EQ(given.ranks, 2);
  EXPECT_EQ(options("-n 010 x").ranks, 10);
  EXPECT_EQ(given.ssh_options, (StringList{"-p", "2222", "-i", "my key"}));
  EXPECT_EQ(given.interfaces, (StringList{"a", "b", "c"}));
  EXPECT_EQ(given.start_timeout, std::chrono::seconds(7));
  EXPECT_TRUE(given.output.timestamps && !given.verbose && given.notes.empty());
  EXPECT_EQ(given.command, (StringList{"python", "-u", "--verbose"}));
  EXPECT_EQ(options("--timeline-file DYNAMIC x").settings.at("HALAY_TIMELINE"), "DYNAMIC");
  EXPECT_EQ(options("--no-stall-check --stall-check x").settings.at("HALAY_STALL_CHECK_DISABLE"),
            "0");
}

TEST_F(Launch, TakesEverySpellingOfHorovodruns) {
  for (const char* line : {"-np 3 x", "-np=3 x", "-n=3 x", "--num-p 3 x", "-np 1 -np 3 -- x"})
    EXPECT_EQ(options(line).ranks, 3) << line;
  for (const char* line : {"-Ha:3 x", "-H=a:3 x", "--hosts=a:3 x"})
    EXPECT_EQ(ranks(line), "a a a") << line;
  EXPECT_EQ(ranks("-np 1 -H '' --config-file= --start-timeout '' x"), "localhost");
  EXPECT_TRUE(options("-cb").check_build);
  EXPECT_TRUE(options("-np 1 --prefix x").output.timestamps);
  EXPECT_EQ(options("-np 1 --net 'a, b' x y").interfaces, (StringList{"a", "b"}));
  EXPECT_EQ(options("-np 1 --mpi-args -np -i=-cb x").mpi_args, "-np");
  EXPECT_EQ(options("-np 1 -- -cb").command, StringList{"-cb"});
  // mpirun's spellings are not taken for something else.
  EXPECT_TRUE(is_refused("-np 1 -host a x", {"unknown option -host;"}));
  EXPECT_TRUE(is_refused("-np 1 -verbose x", {"unknown option -verbose;"}));
}

TEST_F(Launch, SaysInOneLineThatAFlagHasNoMeaning) {
  for (const std::string flag : {"--cycle-time-ms 0.5",
                                 "--timeline-mark-cycles",
                                 "--no-timeline-mark-cycles",
                                 "--autotune",
                                 "--no-autotune",
                                 "--autotune-log-file f",
                                 "--autotune-warmup-samples 1",
                                 "--autotune-steps-per-sample 1",
                                 "--autotune-bayes-opt-max-samples 1",
                                 "--autotune-gaussian-process-noise 0.5",
                                 "--hierarchical-allreduce",
                                 "--no-hierarchical-allreduce",
                                 "--hierarchical-allgather",
                                 "--no-hierarchical-allgather",
                                 "--torus-allreduce",
                                 "--no-torus-allreduce",
                                 "--log-with-timestamp",
                                 "--log-without-timestamp",
                                 "--log-hide-timestamp",
                                 "--no-log-hide-timestamp",
                                 "--mpi-threads-disable",
                                 "--no-mpi-threads-disable",
                                 "--num-nccl-streams 2",
                                 "--thread-affinity 0",
                                 "--gloo-timeout-seconds 3",
                                 "--disable-cache"}) {
    const Options given = options("-np 1 " + flag + " x");
    EXPECT_TRUE(given.settings.empty() && given.command == StringList{"x"}) << flag;
    ASSERT_EQ(given.notes.size(), 1) << flag;
    EXPECT_TRUE(mentions(given.notes[0], {split(flag, " ")[0] + " has no effect: "}));
  }
}

TEST_F(Launch, RefusesWhatHalayLacksOrIsWrong) {
  EXPECT_TRUE(is_refused("--jsrun x", {"--jsrun is refused"}));
  EXPECT_TRUE(is_refused("--cycle-time-ms -1 x", {"--cycle-time-ms is \"-1\""}));
  EXPECT_TRUE(is_refused("--fusion-threshold-mb big x", {"--fusion-threshold-mb is \"big\""}));
  EXPECT_TRUE(is_refused("--log-level LOUD x", {"--log-level is \"LOUD\"", "one of info"}));
  EXPECT_TRUE(is_refused("-np 1 --start-timeout 0 x", {"--start-timeout is \"0\""}));
  EXPECT_TRUE(is_refused("-H a:1 -hostfile f x", {"excludes"}));
  EXPECT_TRUE(is_refused("--dry-run x", {"--dry-run needs -np"}));
  EXPECT_TRUE(is_refused("--stall x", {"could be --stall-check or "}));
  EXPECT_TRUE(is_refused("-np 1 --timeline --gloo x", {"--timeline needs a value, but --gloo"}));
  EXPECT_TRUE(is_refused("--mpi-args --verbose x", {"--mpi-args needs -np"}));
  EXPECT_TRUE(is_refused("--binding-args --verbose x", {"--binding-args needs -np"}));
  EXPECT_TRUE(is_refused("-np", {"-np needs a value"}));
  EXPECT_TRUE(is_refused("-np 1 x " + std::string(120'000, 'y'), {"more than 120000 bytes"}));
}

TEST_F(Launch, TakesHorovodrunsConfigFileBelowTheFlags) {
  const std::string line = config(
      "\xEF\xBB\xBF"
      "controller: gloo\r\n"
      "params:\r\n  fusion_threshold_mb: 1\r\n  cache_capacity: 5\r\n  cycle_time_ms: 10\r\n"
      "  torus_allreduce:\r\n"
      "timeline: {filename: '/a b.json', mark_cycles: yes}\r\n"
      "stall_check:\r\n  enabled: False\r\n  warning_time_seconds: 120\r\n  typo: 1\r\n"
      "autotune:\r\n"
      "logging:\r\n  level: INFO\r\n");
  const Options given = options("--cache-capacity 6 --mpi " + line + " x");
  EXPECT_EQ(given.settings, (Variables{{"HALAY_FUSION_THRESHOLD", "1048576"},
                                       {"HALAY_CACHE_CAPACITY", "6"},
                                       {"HALAY_TIMELINE", "/a b.json"},
                                       {"HALAY_STALL_CHECK_DISABLE", "1"},
                                       {"HALAY_STALL_CHECK_TIME_SECONDS", "120"},
                                       {"HALAY_LOG_LEVEL", "INFO"}}));
  ASSERT_EQ(given.notes.size(), 2);
  EXPECT_TRUE(mentions(given.notes[0], {"c.yaml:11: \"stall_check.typo\" is unknown"}));
  EXPECT_TRUE(mentions(given.notes[1],
                       {"params.cycle_time_ms (", "timeline.mark_cycles (", "have no effect"}));
  EXPECT_EQ(given.controller, Controller::Mpi);
  EXPECT_EQ(options(line + " x").controller, Controller::Direct);
  EXPECT_TRUE(options(config("# nothing\n") + " x").settings.empty());
}

TEST_F(Launch, NamesTheBadLineOfAConfigFile) {
  for (const auto& [text, reason] : std::initializer_list<std::pair<std::string, std::string>>{
           {"params:\n  cache_capacity: many\n", "c.yaml:2) is \"many\""},
           {"params:\n  cache_capacity: [1]\n", "c.yaml:2: params.cache_capacity must be a single"},
           {"\nstall_check: {enabled: maybe}\n", "c.yaml:2: stall_check.enabled must be true or"},
           {"params: 3\n", "c.yaml:1: params must hold"},
           {"- a\n", "c.yaml:1: the file must hold"},
           {"controller: ccl\n", "must be mpi or gloo"},
           {"a: 1\nb: ]\n", "c.yaml:2: it is not YAML"},
           {std::string(501, '['), "nested too deeply"},
           {std::string(100'000, '['), "nested too deeply"}}) {
    EXPECT_TRUE(is_refused(config(text) + " x", {reason}));
  }
}

TEST_F(Launch, FillsTheHostsInOrder) {
  EXPECT_EQ(ranks("-np 3 x"), "localhost localhost localhost");
  EXPECT_EQ(ranks("-np 4 -H b:1,a:2,c:3,d:1 x"), "b a a c");
  EXPECT_EQ(ranks("-H a,b,a,b x"), "a a b b");
  EXPECT_TRUE(
      mentions(for_shell(plan("-np 4 -H b:1,a:2,c:3,d:1 x").command), {" -np 4 -H b:1,a:2,c:1 "}));
  EXPECT_TRUE(mentions(for_shell(plan("-H [::1]:2,a,127.0.0.1,[fd00:77::2] x").command),
                       {" -H localhost:3,a:1,ipv6--fd00-77--2:1 "}));
  EXPECT_TRUE(is_refused("-np 5 -H a:2,b:2 x", {"5 ranks", "only 4 slots"}));
  EXPECT_TRUE(is_refused("-H a:5000 x", {"5000 slots", "4096 ranks"}));
}

TEST_F(Launch, IsTheSameForEquivalentHostfiles) {
  const std::string expected = describe(plan("-np 3 -H a:2,b:1 x"));
  EXPECT_TRUE(expected.starts_with("rank 0: a\nrank 1: a\nrank 2: b\nmpirun "));
  for (const char* text : {"a slots=2\nb slots=4\nc\n", "a\r\nb\r\na\r\n", "a:1\na max_slots=1\nb"})
    EXPECT_EQ(
        describe(plan("-np 3 -hostfile " + folder.write(std::to_string(text[2]), text) + " x")),
        expected);
}

TEST_F(Launch, TakesTheHostsOfASlurmAllocation) {
  variables.set("SLURM_JOB_ID", "7");
  variables.set("SLURM_JOB_NODELIST", "n[09-11]");
  variables.set("SLURM_TASKS_PER_NODE", "2(x2),1");
  EXPECT_EQ(ranks("-np 5 x"), "n09 n09 n10 n10 n11");
  EXPECT_TRUE(is_refused("-np 6 x", {"6 ranks", "Slurm allocation has only 5 slots"}));
  EXPECT_EQ(plan("-H n10:4 x").method, Plan::Method::Slurm);
  EXPECT_EQ(plan("-H n10-ib:4 x").method, Plan::Method::Ssh);
  variables.set("SLURM_TASKS_PER_NODE", "2");
  EXPECT_TRUE(is_refused("-np 1 x", {"3 hosts, but SLURM_TASKS_PER_NODE is \"2\""}));
  variables.set("SLURM_JOB_NODELIST", machine_name().c_str());
  EXPECT_EQ(ranks("-np 3 x"), "localhost localhost localhost");
}

TEST_F(Launch, NamesVariablesAndNeverShowsTheirValues) {
  variables.set("API_TOKEN", "hunter2");
  variables.set("CUDA_VISIBLE_DEVICES", "0");
  variables.set("--mca", "x");
  const std::string text = describe(
      plan("-H a,b --mpi-args='-x KEY=hunter3 -x HOSTNAME -mca mca_base_env_list OLD=hunter4' x"));
  EXPECT_TRUE(mentions(text, {" -x API_TOKEN ", " -x KEY ", " -x OLD ", " -x PATH "}));
  for (const char* absent : {"hunter", "CUDA_VISIBLE_DEVICES", "-x --mca"})
    EXPECT_EQ(text.find(absent), std::string::npos) << absent;
}

TEST_F(Launch, SpellsMpirunsOptionsForItsVersionAndOnlyOnce) {
  const std::string line =
      "-H a,b --binding-args '-bind-to core' --mpi-args \"--oversubscribe -mca plm_rsh_args '-p "
      "12' "
      "-mca orte_keep_fqdn_hostnames 0\" x";
  const std::string old = for_shell(plan(line, 4).command), recent = for_shell(plan(line).command);
  EXPECT_TRUE(mentions(old, {"--mca plm_rsh_agent ", "--bind-to core --oversubscribe"}));
  EXPECT_TRUE(mentions(recent, {"--prtemca plm_ssh_agent ", "--mca orte_keep_fqdn_hostnames 0"}));
  for (const char* once : {"bind-to", "oversubscribe", "keep_fqdn"})
    EXPECT_EQ(recent.find(once), recent.rfind(once));
  EXPECT_EQ(plan(line).ssh, (StringList{"ssh", "-p", "12", "-x", "-T", "-o", "BatchMode=yes"}));
  EXPECT_EQ(plan("-H a --mpi-args '--prtemca plm_ssh_agent /bin/agent' x").ssh,
            StringList{"/bin/agent"});
  EXPECT_TRUE(plan("-H a,b --mpi-args '--map-by node' x").moves_ranks);
  EXPECT_EQ(plan("-np 1 --mpi-args '-wdir /usr' x").folder, "/usr");
  EXPECT_TRUE(is_refused(R"(-H a --mpi-args "-mca name 'a\$(id)'" x)", {"shells as code"}));
  EXPECT_TRUE(is_refused(R"(-H a --mpi-args "-mca 'a;id' 1" x)", {"shells as code"}));
  EXPECT_TRUE(is_refused("-np 1 --mpi-args '-H b' x", {"use halayrun's own -H"}));
  EXPECT_TRUE(is_refused("-np 1 --mpi-args '-x $(id)' x", {"--mpi-args has"}));
  EXPECT_TRUE(is_refused("-np 1 --mpi-args '-mca a' x", {"-mca lacks a value"}));
}

TEST(SettingsPage, HasEveryFlagAndSetting) {
  const std::string page = test::read_file(HALAY_SOURCE_DIR "/docs/settings.md");
  testing::internal::CaptureStdout();
  parse_options({"--help"});
  for (const std::string& word : split(testing::internal::GetCapturedStdout(), " ,=\n")) {
    if (word.starts_with("--")) {
      EXPECT_TRUE(mentions(page, {'`' + word + '`'}));
    }
  }
  for (const HorovodFlag& definition : horovod_flags()) {
    const std::string flag = split(definition.flags, ",")[0];
    EXPECT_TRUE(
        mentions(page, {flag.starts_with("--autotune-") ? "--autotune-*" : flag,
                        definition.action == HorovodFlag::Action::Sets ? definition.key : ""}));
  }
  for (const auto& [name, value] : shared_settings({}))
    EXPECT_TRUE(mentions(page, {"| `" + name.substr(name.find('_') + 1) + "` |"}));
}

TEST(StringList, PassThroughMpirunAndShellsUnchanged) {
  std::string word;
  for (int byte = 1; byte < 256; ++byte) word += static_cast<char>(byte);
  const StringList words{word, "", "+", "%41", "a,b", "-x", "./train", "it's"};
  EXPECT_EQ(unpack(pack(words)), words);
  EXPECT_TRUE(is_plain(pack(words)));
  EXPECT_EQ(pack({": --mca $x", "./train", "-np"}), "+%3A%20--mca%20%24x,./train,+-np");
  EXPECT_EQ(for_shell({"a=b", "it's $x", ""}), R"(a=b 'it'\''s $x' '')");
}

}  // namespace
}  // namespace halay::launcher
