// Whole jobs on emulated GPUs, seen from outside.

#include <sys/socket.h>

#include <csignal>

#include "launcher/base/sockets.h"
#include "runtime/core/launch_environment.h"
#include "runtime/core/supervisor_link.h"
#include "tests/jobs/trace.h"
#include "tests/report/report.h"

namespace halay::test {
namespace {

constexpr const char* kDeadline = "HALAY_STALL_SHUTDOWN_TIME_SECONDS=2";

Words on_gpus(int ranks, Words arguments) {
  arguments.insert(arguments.begin(), HALAY_GPU_SCENARIO);
  return on_ranks(ranks, arguments);
}

// The job has ended by itself, and broken no rule of the libraries.
testing::AssertionResult fails_cleanly(Job& job, std::initializer_list<std::string_view> parts) {
  if (job.status() != 0 && job.count("emulated GPU: ") == 0) return mentions(job.output(), parts);
  return testing::AssertionFailure() << "the job ended with " << job.status() << ":\n"
                                     << job.output();
}

TEST(Devices, OneForEachRankUseNcclWithoutAWord) {
  for (const char* scenario : {"sum", "own-view"}) {
    Job job(on_gpus(3, {scenario}));
    EXPECT_TRUE(succeeds(job));
    EXPECT_EQ(job.count("sum 6 through nccl"), 6) << job.output();
    EXPECT_EQ(job.count("halay:"), 0) << job.output();
  }
}

TEST(Devices, EveryRankOnGpu0IsToldOnceWithTheFix) {
  Job job(on_gpus(3, {"sum", "0"}));
  EXPECT_TRUE(succeeds(job, {"ranks 0-2", "share GPU 0 (GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0)",
                             "sees 4 GPUs", "halay::device()", "pinned host memory"}));
  EXPECT_EQ(job.count("sum 6 through host"), 6);
  EXPECT_EQ(job.count("halay: "), 1);
}

TEST(Devices, TooFewAreSharedThroughTheHost) {
  Job job(on_gpus(3, {"sum"}), {"HALAY_EMULATED_GPUS=2"});
  EXPECT_TRUE(succeeds(job, {"ranks 0, 2", "3 ranks", "sees 2 GPUs", "one rank for each GPU"}));
  EXPECT_EQ(job.count("sum 6 through host"), 6);

  Job meant(on_gpus(3, {"sum"}), {"HALAY_EMULATED_GPUS=2", "HALAY_GPU_OPERATIONS=host"});
  EXPECT_TRUE(succeeds(meant, {"sum 6 through host"}));
  EXPECT_EQ(meant.count("halay: "), 0);

  Job forced(on_gpus(3, {"sum"}), {"HALAY_EMULATED_GPUS=2", "HOROVOD_GPU_OPERATIONS=NCCL"});
  EXPECT_TRUE(fails_cleanly(forced, {"ranks 0, 2", "Duplicate GPU"}));
  EXPECT_EQ(forced.count(" caught "), 3);
}

TEST(Devices, AreLeftAloneUntilAnOpNamesOneThatExists) {
  Job job(on_gpus(2, {"cpu-only"}));
  EXPECT_TRUE(succeeds(job, {"GPU 7 cannot be used: invalid device ordinal"}));
  EXPECT_EQ(job.count("set a device 0 times"), 2);
}

TEST(Devices, AreListedByCheckBuild) {
  Job job({HALAY_GPU_SCENARIO, "check-build"},
          {"CUDA_VISIBLE_DEVICES=3,1", "HALAY_EMULATED_NCCL=22105"});
  EXPECT_TRUE(succeeds(job, {"[X] NCCL 2.21.5", "[X] CUDA 1",
                             "0: Emulated GPU, sm_90, 32768 MiB, GPU-a3a3", "1: Emulated GPU"}));
  Job none({HALAY_GPU_SCENARIO, "check-build"}, {"CUDA_VISIBLE_DEVICES="});
  EXPECT_TRUE(succeeds(none, {"none: ", "no CUDA-capable device"}));
}

TEST(Libraries, WithoutNcclTheHostCarriesTheTensors) {
  Job job(on_ranks(3, {HALAY_GPU_SCENARIO_WITHOUT_NCCL, "sum"}));
  EXPECT_TRUE(succeeds(job, {"built without NCCL", "pinned host memory", "-DHALAY_NCCL=ON"}));
  EXPECT_EQ(job.count("sum 6 through host"), 6);
  EXPECT_EQ(job.count("halay: "), 1);

  Job forced(on_ranks(2, {HALAY_GPU_SCENARIO_WITHOUT_NCCL, "sum"}), {"HALAY_GPU_OPERATIONS=nccl"});
  EXPECT_TRUE(
      fails_cleanly(forced, {"HALAY_GPU_OPERATIONS is \"nccl\", but Halay was built without"}));
  Job report({HALAY_GPU_SCENARIO_WITHOUT_NCCL, "check-build"});
  EXPECT_TRUE(succeeds(report, {"[ ] NCCL\n", "[X] CUDA"}));
}

TEST(Libraries, NcclsThatDifferAreNamed) {
  Job job(on_gpus(3, {"other-nccl", "22703"}));
  EXPECT_TRUE(
      succeeds(job, {"NCCL is 2.27.3 on rank 1, but", "on ranks 0, 2", "sum 6 through host"}));
}

TEST(Libraries, NcclMayBeNonblocking) {
  Job job(on_gpus(3, {"sum"}), {"NCCL_COMM_BLOCKING=0"});
  EXPECT_TRUE(succeeds(job, {"sum 6 through nccl"}));
}

TEST(SteadyState, NeitherAllocatesNorWaitsForTheDevice) {
  for (const std::string way : {"nccl", "host"}) {
    Job job(on_gpus(3, {"steady"}), {"HALAY_GPU_OPERATIONS=" + way, "HALAY_TIMELINE=t.json"});
    ASSERT_TRUE(succeeds(job));
    EXPECT_GT(job.numbers_after("at first ").at(0), 0);
    EXPECT_EQ(job.numbers_after(", later "), std::vector<double>(3, 0)) << job.output();
    EXPECT_EQ(job.numbers_after("lone sum "), std::vector<double>(3, 0));
    EXPECT_EQ(job.count(way == "nccl" ? "streams made 1, communicators destroyed 1, aborted 0"
                                      : "streams made 1, communicators destroyed 0, aborted 0"),
              3);
  }
}

struct Fault {
  std::string function;
  std::string way = "nccl";
  int successes = 0;
};

class Faults : public testing::TestWithParam<Fault> {};

void PrintTo(const Fault& fault, std::ostream* out) {
  *out << fault.way << '.' << fault.function << '.' << fault.successes;
}

INSTANTIATE_TEST_SUITE_P(In, Faults,
                         testing::ValuesIn(std::vector<Fault>{{"cudaGetDeviceProperties"},
                                                              {"cudaStreamCreateWithPriority"},
                                                              {"cudaMalloc"},
                                                              {"cudaFuncGetAttributes"},
                                                              {"ncclGetUniqueId"},
                                                              {"ncclCommInitRankConfig"},
                                                              {"ncclCommGetAsyncError"},
                                                              {"cudaStreamWaitEvent"},
                                                              {"cudaLaunchKernelEx"},
                                                              {"cudaLaunchKernelEx", "nccl", 2},
                                                              {"ncclAllReduce"},
                                                              {"ncclAllGather"},
                                                              {"ncclGroupStart"},
                                                              {"ncclBroadcast"},
                                                              {"ncclGroupEnd"},
                                                              {"cudaEventQuery"},
                                                              {"cudaMallocHost", "host"},
                                                              {"cudaMemcpyAsync", "host"},
                                                              {"cudaEventQuery", "host"}}));

TEST_P(Faults, ReachEveryRankAndFreeItsStream) {
  const Fault& fault = GetParam();
  Job job(on_gpus(3, {"fault", fault.function, std::to_string(fault.successes)}),
          {"HALAY_GPU_OPERATIONS=" + fault.way});
  EXPECT_TRUE(fails_cleanly(job, {"cannot go on: ", "injected error"}));
  EXPECT_EQ(job.count(" caught halay: rank 0"), 3) << job.output();
  EXPECT_EQ(job.count("stream goes on"), 3) << job.output();
}

TEST(Failures, OfASubmissionConcernOnlyItsCaller) {
  Job job(on_gpus(3, {"refused-once"}));
  EXPECT_TRUE(succeeds(job, {"rank 0 caught", "cudaEventRecord failed"}));
  EXPECT_EQ(job.count("sum 6"), 3);
}

TEST(Failures, OfTheNetworkSpoilResultsThatWereHandedOut) {
  for (const char* how : {"broken", "garbled"}) {
    Job job(on_gpus(3, {"lose-peer", how}));
    EXPECT_TRUE(fails_cleanly(job, {"rank 1", "network error"}));
    EXPECT_EQ(job.count("did not finish allreduce \"w\""), 3) << job.output();
    EXPECT_EQ(job.count("stream goes on"), 3);
    EXPECT_EQ(job.count("again caught"), 3);
  }
}

TEST(Votes, WaitForTheDevice) {
  Job job(on_gpus(3, {"vote-waits"}));
  EXPECT_TRUE(succeeds(job));
  EXPECT_EQ(job.count("has waited"), 3) << job.output();
}

TEST(Votes, PassNoAbortedOpAndCommunicatorsAreMadeAgain) {
  for (const std::string how : {"garbled", "killed", "busy"}) {
    Job job(halayrun_with({"-np", "3", "--min-np", "2", HALAY_GPU_SCENARIO, "recover", how}));
    EXPECT_TRUE(succeeds(job));
    EXPECT_EQ(job.count("garbage") + job.count("emulated GPU: "), 0) << job.output();
    EXPECT_EQ(job.count("made 2, aborted 1"), how == "killed" ? 2 : 3) << job.output();
  }
}

// Runs a scenario and returns what the ranks tell their launcher.
Words notices_of(const Words& arguments) {
  const launcher::Listener listener = launcher::listen_locally(SOCK_SEQPACKET);
  Words command{"env", std::string(kObserverSocket) + '=' + listener.name, HALAY_GPU_SCENARIO};
  command.insert(command.end(), arguments.begin(), arguments.end());
  Job job(on_ranks(2, command));
  EXPECT_TRUE(fails_cleanly(job, {"caught"}));
  Words notices;
  while (launcher::Descriptor rank = launcher::accept_from(listener)) {
    for (std::string text; !(text = rank.read_some()).empty();) notices.push_back(text);
  }
  return notices;
}

TEST(Failures, OfAPeerAreNotBlamedOnTheRankThatNcclTells) {
  EXPECT_GE(std::ranges::count(notices_of({"lose-peer", "garbled"}), "broken"), 1);
  const Words own_fault = notices_of({"fault", "ncclAllReduce", "0"});
  EXPECT_EQ(std::ranges::count(own_fault, "ready"), 2);
  EXPECT_EQ(std::ranges::count(own_fault, "broken"), 0);
}

TEST(Failures, ThatNcclNeverReportsEndAtTheDeadline) {
  Job silent(on_gpus(3, {"lose-peer", "silent"}), {kDeadline});
  EXPECT_TRUE(fails_cleanly(silent, {"allreduce \"w\" has waited 2", "on the GPUs"}));
  EXPECT_EQ(silent.count("again caught"), 3) << silent.output();

  Job stopped(on_gpus(3, {"lose-peer", "stopped"}), {kDeadline});
  EXPECT_TRUE(fails_cleanly(stopped, {"for rank 1", "does not respond", "again caught"}));
}

TEST(Failures, ThatKeepACallOfNcclFromReturningEndAtTheDeadline) {
  for (const char* mode : {"NCCL_COMM_BLOCKING=1", "NCCL_COMM_BLOCKING=0"}) {
    Job job(on_gpus(3, {"unreachable"}), {kDeadline, mode});
    EXPECT_TRUE(fails_cleanly(job, {"allreduce \"w\" has waited 2"}));
    EXPECT_EQ(job.count(" caught "), 3) << job.output();
    EXPECT_EQ(job.count("stream goes on, 1 aborted"), 3) << job.output();
  }
}

TEST(Failures, ThatTheProgramNeverSeesFailTheJob) {
  Job job(on_gpus(2, {"lose-peer", "unnoticed"}), {kDeadline});
  EXPECT_TRUE(fails_cleanly(job, {"did not finish allreduce \"w\"", "undefined"}));
}

TEST(Failures, KeepTensorsThatAStuckDeviceMayStillUse) {
  Job job(on_gpus(2, {"stuck-device"}), {kDeadline});
  EXPECT_TRUE(fails_cleanly(job, {"caught", "has waited"}));
  EXPECT_EQ(job.count("still has its tensor"), 2) << job.output();
}

TEST(Timeline, HasTheDevicesOwnTimes) {
  Job job(on_gpus(3, {"traced"}), {"HALAY_TIMELINE=t.json"});
  ASSERT_TRUE(succeeds(job));
  Trace trace(job.folder() / "t.json");
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(trace.devices[rank],
              "rank " + std::to_string(rank) + ": GPU " + std::to_string(rank));
    for (const char* phase : {"MEMCPY_IN_FUSION_BUFFER", "NCCL_ALLGATHER", "REDUCE_GATHERED",
                              "MEMCPY_OUT_FUSION_BUFFER", "NCCL_BCAST"}) {
      EXPECT_FALSE(trace.device_slices[rank][phase].empty()) << phase;
    }
    // The hosts had queued it all before the delay. Rank 1 waits for its data, the others for it.
    const Trace::Span& late = trace.spans[rank]["late"].at(0);
    const nlohmann::json& slice =
        trace.device_slices[rank][rank == 1 ? "WAIT_FOR_DATA" : "NCCL_ALLREDUCE"].back();
    EXPECT_EQ(slice["args"]["batch"], late.args["batch"]);
    EXPECT_GT(slice["dur"], 100'000);
    EXPECT_GE(slice["ts"], late.begin);
    EXPECT_LE(slice["ts"].get<double>() + slice["dur"].get<double>(), late.end + 0.01);
    EXPECT_EQ(late.phases, (Words{"NEGOTIATE_ALLREDUCE", "FUSION_QUEUE", "NCCL_ALLREDUCE"}));
  }
}

TEST(Report, FindsRanksThatShareAGpu) {
  for (const bool shared : {true, false}) {
    Job job(on_gpus(3, {"sum"}),
            {"HALAY_TIMELINE=t.json", shared ? "HALAY_EMULATED_GPUS=2" : "HALAY_EMULATED_GPUS=3"});
    ASSERT_TRUE(succeeds(job));
    const nlohmann::json report = report_on({job.folder() / "t.json"});
    EXPECT_EQ(findings_of(report).contains("shared_gpu"), shared) << report;
    EXPECT_EQ(bool{mentions(report["findings"].dump(), {"GPU-a0a0", "serves ranks 0, 2"})}, shared);
  }
}

TEST(Timeline, ShowsTheWayThroughTheHost) {
  Job job(on_gpus(2, {"traced"}), {"HALAY_TIMELINE=t.json", "HALAY_GPU_OPERATIONS=host"});
  ASSERT_TRUE(succeeds(job));
  Trace trace(job.folder() / "t.json");
  EXPECT_EQ(trace.spans[0]["late"].at(0).phases.back(), "HOST_ALLREDUCE");
  EXPECT_TRUE(trace.slices[0].contains("MPI_ALLREDUCE"));
  EXPECT_FALSE(trace.device_slices[0]["MEMCPY_IN_HOST_BUFFER"].empty());
  EXPECT_FALSE(trace.device_slices[0]["MEMCPY_OUT_HOST_BUFFER"].empty());
}

#ifdef HALAY_GPU_BENCH
TEST(Benchmark, ChecksItsSumsAndFailsIfItMissesItsTarget) {
  Job job(on_ranks(
      3, {HALAY_GPU_BENCH, "--repeats", "1", "--target", "0", "--sum", "scalar", "tiny1000"}));
  EXPECT_TRUE(succeeds(job, {"161 tensors", "  unpack ", "is met", "\nscalar ", "\ntiny1000 "}));

  Job missed({HALAY_GPU_BENCH, "--repeats", "1", "--target", "1e9", "--pack", "tiny1000"});
  EXPECT_EQ(missed.status(), 3);
  EXPECT_EQ(missed.count("MISSED"), 2) << missed.output();
}

TEST(Benchmark, RefusesABadOptionOnce) {
  Job job(on_ranks(3, {HALAY_GPU_BENCH, "--sum", "train-deep"}));
  EXPECT_EQ(job.status(), 2);
  EXPECT_EQ(job.count("--sum: \"train-deep\" is not one of scalar, "), 1) << job.output();
}
#endif

TEST(CheckOnHardware, IsSkippedWithoutAGpu) {
  Job job({HALAY_SOURCE_DIR "/tests/gpu/check"}, {"CUDA_VISIBLE_DEVICES="});
  EXPECT_EQ(job.status(), 77);
  EXPECT_EQ(job.output(), "SKIPPED: no GPU was found\n");
}

TEST(Emulator, KeepsDeviceMemoryFromTheHost) {
  Job job({HALAY_GPU_SCENARIO, "read-from-host"});
  EXPECT_EQ(job.status(), 128 + SIGSEGV);
}

}  // namespace
}  // namespace halay::test
