#include <gtest/gtest.h>

#include "launcher/base/strings.h"
#include "launcher/placement/core_share.h"
#include "tests/support/scratch.h"
#include "tests/support/variables.h"

namespace halay::launcher {
namespace {

TEST(Placement, GivesEachCoreToOneRankWithItsHardwareThreads) {
  const std::vector<Core> cores{{0, 7}, {1, 8}, {2, 9}, {3, 10}, {4, 11}, {5, 12}, {6, 13}};
  for (int ranks = 1; ranks <= 7; ++ranks) {
    std::vector<Core> all;
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<Core> share = share_of(cores, rank, ranks);
      EXPECT_TRUE(std::ssize(share) == 7 / ranks || std::ssize(share) == 7 / ranks + 1);
      all.insert(all.end(), share.begin(), share.end());
    }
    EXPECT_EQ(all, cores);
  }
  EXPECT_TRUE(share_of(cores, 7, 8).empty());
}

// Two sockets of two memory nodes each, whose CPUs are numbered in turns, as some firmware does.
TEST(Placement, KeepsEachRankOnOneMemoryNode) {
  const test::Scratch root;
  const auto node_of = [](int cpu) { return cpu % 4; };
  std::vector<int> cpus;
  for (int cpu = 0; cpu < 48; ++cpu) {
    const std::string folder = "sys/devices/system/cpu/cpu" + std::to_string(cpu);
    root.write(folder + "/topology/physical_package_id", std::to_string(cpu % 2));
    root.write(folder + "/topology/thread_siblings_list",
               std::to_string(cpu % 24) + ',' + std::to_string(cpu % 24 + 24));
    root.write(folder + "/node" + std::to_string(node_of(cpu)) + "/cpulist", "");
    cpus.push_back(cpu);
  }
  const std::vector<Core> cores = cores_of(cpus, root.path());
  for (const int ranks : {4, 8, 12, 16, 24}) {
    for (int rank = 0; rank < ranks; ++rank) {
      const std::vector<Core> share = share_of(cores, rank, ranks);
      ASSERT_FALSE(share.empty());
      for (const Core& core : share) {
        EXPECT_EQ(core, (Core{core[0], core[0] + 24}));
        EXPECT_EQ(node_of(core[0]), node_of(share[0][0])) << rank << " of " << ranks;
      }
    }
  }
}

std::vector<int> first_cpus(int rank, int ranks, const std::vector<Gpu>& gpus) {
  std::vector<int> cpus;
  for (const Core& core : share_of({{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}, rank, ranks, gpus))
    cpus.push_back(core.front());
  return cpus;
}

TEST(Placement, PrefersTheCoresNextToARanksGpuAndWastesNone) {
  using Cpus = std::vector<int>;
  const Gpu left{"a", {0, 1, 2, 3}}, right{"b", {4, 5, 6, 7}}, unknown{"c", {}};
  EXPECT_EQ(first_cpus(0, 2, {right, left}), (Cpus{4, 5, 6, 7}));
  EXPECT_EQ(first_cpus(1, 2, {right, left}), (Cpus{0, 1, 2, 3}));
  EXPECT_EQ(first_cpus(2, 4, {right, left, right, left}), (Cpus{6, 7}));
  EXPECT_EQ(first_cpus(0, 2, {right, right}), (Cpus{4, 5, 0, 1}));
  EXPECT_EQ(first_cpus(1, 2, {right, right}), (Cpus{6, 7, 2, 3}));
  EXPECT_EQ(first_cpus(0, 2, {unknown, left}), (Cpus{4, 5, 6, 7}));
  // With a GPU of its own for each task, no rank knows where the others' are.
  EXPECT_EQ(first_cpus(0, 2, {right}), (Cpus{0, 1, 2, 3}));
}

TEST(Machine, HasTheLeastLimitOfAllCgroupsAbove) {
  const test::Scratch two;
  EXPECT_EQ(cpu_limit(two.path()), std::nullopt);
  two.write("proc/self/cgroup", "0::/pod/job\n");
  two.write("proc/self/mountinfo",
            "30 25 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  two.write("sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_limit(two.path()), std::nullopt);
  two.write("sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  two.write("sys/fs/cgroup/cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu_limit(two.path()), 2.5);

  const test::Scratch one;  // In a container, which has only its own group mounted.
  one.write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/ab\n");
  one.write("proc/self/mountinfo",
            "31 25 0:27 /docker/ab /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n");
  one.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "50000\n");
  one.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_limit(one.path()), std::nullopt);
  one.write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
  EXPECT_EQ(cpu_limit(one.path()), 3);
}

TEST(Machine, NumbersItsGpusAsCudaWill) {
  const test::Scratch root;
  const auto add_gpu = [&](const std::string& bus, const std::string& minor,
                           const std::string& model) {
    root.write("proc/driver/nvidia/gpus/" + bus + "/information",
               "Model: \t\t " + model + "\nIRQ:   \t\t 16\nGPU UUID: \t GPU-" + minor +
                   "abc-def\nBus Location: \t " + bus + "\nDevice Minor: \t " + minor + '\n');
    root.write("sys/bus/pci/devices/" + bus + "/local_cpulist", "0-2,1" + minor + '\n');
  };
  test::ScopedVariables variables;
  variables.set("CUDA_DEVICE_ORDER", nullptr);
  const auto buses = [&](const char* visible) {
    variables.set("CUDA_VISIBLE_DEVICES", visible);
    StringList found;
    for (const Gpu& gpu : visible_gpus(root.path())) found.push_back(gpu.bus.substr(5, 2));
    return join(found, " ");
  };
  add_gpu("0000:b3:00.0", "0", "NVIDIA H100");
  add_gpu("0000:17:00.0", "1", "NVIDIA H100");
  add_gpu("0000:05:00.0", "2", "NVIDIA T400");
  root.write("dev/nvidia0", "");
  root.write("dev/nvidia1", "");
  EXPECT_EQ(buses(nullptr), "17 b3");
  EXPECT_EQ(visible_gpus(root.path())[0].cpus, (std::vector{0, 1, 2, 11}));
  EXPECT_EQ(buses("1,0"), "b3 17");
  EXPECT_EQ(buses(""), "");
  EXPECT_EQ(buses("MIG-0abc"), "");
  root.write("dev/nvidia2", "");
  EXPECT_EQ(buses(nullptr), "");
  EXPECT_EQ(buses("GPU-0abc,GPU-1"), "b3 17");
  variables.set("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
  EXPECT_EQ(buses("0,2"), "05 b3");
}

}  // namespace
}  // namespace halay::launcher
