// What is read from the environment: the settings, and the launcher's description of the job.

#include <cstdlib>

#include "runtime/core/launch_environment.h"
#include "runtime/core/settings_table.h"
#include "tests/support/errors.h"
#include "tests/support/variables.h"

namespace halay::test {
namespace {

class Environment : public testing::Test {
 protected:
  void set(const char* variable, const char* value) { variables_.set(variable, value); }

 private:
  ScopedVariables variables_;
};

TEST_F(Environment, HorovodsNamesCountUnlessHalaysAreSet) {
  set("HOROVOD_FUSION_THRESHOLD", "1000");
  set("HOROVOD_CACHE_CAPACITY", "5");
  set("HALAY_CACHE_CAPACITY", " 7\r");
  set("HOROVOD_CPU_OPERATIONS", "MPI");
  set("HALAY_STALL_CHECK_TIME_SECONDS", "0.25");
  set("HALAY_STALL_CHECK_DISABLE", "True");
  set("HALAY_TIMELINE", "My Trace.json");
  set("HALAY_CHUNK_BYTES", "");
  const Settings settings = Settings::from_environment();
  EXPECT_EQ(settings.fusion_threshold, 1000);
  EXPECT_EQ(settings.cache_capacity, 7);
  EXPECT_EQ(settings.cpu_operations, CpuOperations::Mpi);
  EXPECT_EQ(settings.stall_check_time.count(), 0.25);
  EXPECT_TRUE(settings.stall_check_disable);
  EXPECT_EQ(settings.timeline, "My Trace.json");
  EXPECT_EQ(settings.chunk_bytes, Settings().chunk_bytes);
}

TEST_F(Environment, ABadValueIsNamed) {
  for (const auto& [variable, value] : {std::pair{"HALAY_FUSION_THRESHOLD", "64MB"},
                                        {"HOROVOD_FUSION_THRESHOLD", "-1"},
                                        {"HALAY_CACHE_CAPACITY", "99999999999999999999999"},
                                        {"HALAY_CHUNK_BYTES", "67108865"},
                                        {"HALAY_STALL_CHECK_TIME_SECONDS", "nan"},
                                        {"HALAY_STALL_SHUTDOWN_TIME_SECONDS", "1,5"},
                                        {"HOROVOD_CPU_OPERATIONS", "GLOO"},
                                        {"HALAY_LOG_LEVEL", "loud"}}) {
    set(variable, value);
    EXPECT_TRUE(
        fails(ErrorCode::InvalidSetting, {variable, value, "must be"}, Settings::from_environment));
    unsetenv(variable);
  }
  EXPECT_TRUE(fails(ErrorCode::InvalidSetting, {"CHUNK_BYTES"},
                    [] { check_settings({.chunk_bytes = 1 << 30}); }));
}

TEST_F(Environment, ABatchScriptIsNoJob) {
  set("SLURM_NTASKS", "4");
  set("SLURM_PROCID", "0");
  set("SLURM_LOCALID", "0");
  EXPECT_FALSE(detect_job());
}

TEST_F(Environment, AnMpiSingletonIsNoJob) {
  set("OMPI_MCA_ess", "singleton");
  set("PMIX_NAMESPACE", "335151105");
  set("PMIX_RANK", "0");
  EXPECT_FALSE(detect_job());
  EXPECT_FALSE(launched_rank());
  set(kDirectJobVariable, "outer");
  EXPECT_TRUE(is_in_direct_job());
  set("OMPI_COMM_WORLD_SIZE", "2");
  EXPECT_FALSE(is_in_direct_job());
}

TEST_F(Environment, AJobStepTellsItsLocalRanks) {
  set("SLURM_STEP_NUM_TASKS", "12");
  set("SLURM_STEP_TASKS_PER_NODE", "4(x2),3,1");
  set("SLURM_LOCALID", "0");
  for (const auto& [node, tasks] : {std::pair{"0", 4}, {"1", 4}, {"2", 3}, {"3", 1}}) {
    set("SLURM_NODEID", node);
    EXPECT_EQ(detect_job().value().local_size, tasks);
  }
  EXPECT_EQ(detect_job().value().size, 12);
  set("OMPI_COMM_WORLD_SIZE", "5");
  EXPECT_EQ(detect_job().value().size, 5);
}

}  // namespace
}  // namespace halay::test
