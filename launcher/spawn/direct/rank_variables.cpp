#include "launcher/spawn/direct/rank_variables.h"

#include <cstdlib>
#include <map>

#include "runtime/core/launch_environment.h"
#include "runtime/elastic/protocol.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

bool is_of_another_launcher(const std::string& name) {
  if (name.starts_with("PMIX_MCA_")) return false;  // The user's own.
  for (const char* start : {"OMPI_COMM_WORLD_", "PMIX_", "PMI_", "MPI_LOCAL", "TORCHELASTIC_"}) {
    if (name.starts_with(start)) return true;
  }
  for (const char* whole :
       {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", "SLURM_PROCID", "SLURM_LOCALID",
        "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"}) {
    if (name == whole) return true;
  }
  return false;
}

}  // namespace

StringList RankPlace::variables() const {
  const Variables all{{kDirectJobVariable, job},
                      {kRankVariable, std::to_string(rank)},
                      {kSizeVariable, std::to_string(size)},
                      {kLocalRankVariable, std::to_string(local_rank)},
                      {kLocalSizeVariable, std::to_string(local_size)},
                      {"HOROVOD_HOSTNAME", host},
                      {"HOROVOD_RANK", std::to_string(rank)},
                      {"HOROVOD_SIZE", std::to_string(size)},
                      {"HOROVOD_LOCAL_RANK", std::to_string(local_rank)},
                      {"HOROVOD_LOCAL_SIZE", std::to_string(local_size)},
                      {"HOROVOD_CROSS_RANK", std::to_string(cross_rank)},
                      {"HOROVOD_CROSS_SIZE", std::to_string(cross_size)}};
  StringList entries;
  for (const auto& [name, value] : all) entries.push_back(concat(name, '=', value));
  return entries;
}

std::vector<StringList> variables_of_ranks(const std::string& name,
                                           const std::vector<Host>& hosts) {
  std::vector<RankPlace> places;
  std::map<int, int> hosts_with;  // By local rank.
  for (const Host& host : hosts) {
    for (int local_rank = 0; local_rank < host.slots; ++local_rank) {
      places.push_back({.job = name,
                        .host = host.name,
                        .rank = static_cast<int>(places.size()),
                        .local_rank = local_rank,
                        .local_size = host.slots,
                        .cross_rank = hosts_with[local_rank]++});
    }
  }
  std::vector<StringList> all;
  for (RankPlace& place : places) {
    place.size = static_cast<int>(places.size());
    place.cross_size = hosts_with[place.local_rank];
    all.push_back(place.variables());
  }
  return all;
}

void forget_variables_of_rank() {
  for (const std::string& entry : RankPlace().variables())
    unsetenv(entry.substr(0, entry.find('=')).c_str());
  unsetenv(elastic::kWorkerVariable);
}

void forget_other_launchers() {
  for (const auto& [name, value] : environment()) {
    if (is_of_another_launcher(name)) unsetenv(name.c_str());
  }
}

}  // namespace halay::launcher
