#include "runtime/core/local_ranks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "runtime/core/launch_environment.h"
#include "runtime/core/processes.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay {
namespace {

// "PID IDENTITY" of the process that has claimed the rank.
constexpr const char* kClaimVariable = "HALAY_RANK_PROCESS";

bool has_mark(pid_t pid, std::string_view call) {
  const std::string wanted = concat("/memfd:halay ", call, " (deleted)");
  return std::ranges::count(open_files_of(pid), wanted, &OpenFile::target) > 0;
}

// Differs for the ranks of a job that a rank has launched.
std::string rank_identity(const std::string& announced) {
  std::string values = announced + std::to_string(launched_rank().value_or(-1));
  values += ' ' + pmix_variable("PMIX_NAMESPACE");
  for (const char* name : {kDirectJobVariable, "PMI_SIZE", "SLURM_JOB_ID", "SLURM_STEP_ID"}) {
    values += ' ' + variable(name);
  }
  return std::to_string(hash_of(values));
}

}  // namespace

CallMark::CallMark(std::string_view call)
    : file_(memfd_create(concat("halay ", call).c_str(), MFD_CLOEXEC)) {}

CallMark::~CallMark() {
  if (file_ >= 0) close(file_);
}

std::vector<LocalRank> find_local_ranks(std::string_view call) {
  // A rank may be several processes, such as a script and its program.
  std::map<int, LocalRank> ranks;
  for (const pid_t pid : descendants_of(find_launcher())) {
    const std::string text = process_variable(pid, rank_variable());
    if (text.empty()) continue;
    const auto number = static_cast<int>(std::strtol(text.c_str(), nullptr, 10));
    LocalRank& rank = ranks.try_emplace(number, LocalRank{number}).first->second;
    rank.is_in_call |= has_mark(pid, call);
    rank.is_stopped |= status_of(pid).is_stopped();
  }
  std::vector<LocalRank> found;
  found.reserve(ranks.size());
  for (const auto& [number, rank] : ranks) found.push_back(rank);
  return found;
}

// The claim is made in two ways. The variable reaches a child that has lost its parent, as after
// `program &`. The mark is seen by a child that got an older copy of the environment, such as
// Python's os.environ.
void claim_rank(const std::string& announced) {
  const std::string identity = rank_identity(announced);
  const std::string claim = concat(getpid(), ' ', identity);
  if (variable(kClaimVariable) == claim) return;
  setenv(kClaimVariable, claim.c_str(), 1);
  if (!has_mark(getpid(), "rank " + identity)) CallMark("rank " + identity).keep();
}

bool is_started_by_a_rank(const std::string& announced) {
  const std::string identity = rank_identity(announced);
  if (variable(kClaimVariable).ends_with(' ' + identity))
    return number_in(kClaimVariable) != getpid();
  return std::ranges::any_of(ancestors_of(getpid()),
                             [&](pid_t pid) { return has_mark(pid, "rank " + identity); });
}

}  // namespace halay
