#include "runtime/transport/mpi/job.h"
#include "runtime/core/resources.h"

#include <halay/error.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "runtime/core/launch_environment.h"
#include "runtime/transport/mpi/connection.h"
#include "support/text.h"

namespace halay::mpi {
namespace {

bool ask(int (*query)(int*), const char* call) {
  int answer = 0;
  check(query(&answer), call);
  return answer != 0;
}

void check_list(std::vector<int> ranks, int own, int size) {
  if (ranks.empty()) return;
  std::ranges::sort(ranks);
  if (ranks.front() >= 0 && ranks.back() < size &&
      std::ranges::adjacent_find(ranks) == ranks.end() && std::ranges::binary_search(ranks, own)) {
    return;
  }
  throw Error(ErrorCode::InvalidArgument,
              concat("init_among: the list must have ranks below ", size,
                     ", each once, and among them the caller's, ", own));
}

// The lowest rank that can share memory with this one.
std::string find_machine(const Communicator& world) {
  MPI_Comm shared = MPI_COMM_NULL;
  check(
      MPI_Comm_split_type(world.get(), MPI_COMM_TYPE_SHARED, world.rank(), MPI_INFO_NULL, &shared),
      "MPI_Comm_split_type");
  const auto machine = make_bootstrap(std::make_shared<Communicator>(shared));
  return allgather(*machine, std::to_string(world.rank())).front();
}

JobConnection connect_over(const std::shared_ptr<Communicator>& world) {
  prepare_final_meeting(*world);
  return {make_bootstrap(world), make_transport(world), find_machine(*world)};
}

// Open MPI does not guard its writes to the socket of a rank that has died. Unlike SIG_IGN, a
// handler is not passed on to the programs that this process starts.
void survive_closed_sockets() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) != 0 || action.sa_handler != SIG_DFL) return;
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  sigaction(SIGPIPE, &action, nullptr);
}

void start_mpi(const Job& job) {
  if (const auto problem = lack_of_descriptors(16)) throw Error(ErrorCode::Aborted, *problem);
  keep_local_job_off_network(job);
  spare_small_shared_memory(job);
  int level = MPI_THREAD_SINGLE;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
  set_must_finalize(true);
}

}  // namespace

std::optional<JobConnection> connect(const Members& members, void (*before_finalize)(),
                                     const Awaited& awaited) {
  enter_start_thread();
  const std::optional<Job> job = detect_job();
  if (!ask(MPI_Initialized, "MPI_Initialized")) {
    if (members.communicator) {
      throw Error(ErrorCode::InvalidArgument,
                  "init_among: MPI has not started, so it has no communicator");
    }
    if (!job) {
      check_list(members.ranks, 0, 1);
      return std::nullopt;
    }
    start_mpi(*job);
  }
  call_at_finalize(before_finalize);
  int level = MPI_THREAD_SINGLE;
  check(MPI_Query_thread(&level), "MPI_Query_thread");
  if (level < MPI_THREAD_MULTIPLE) {
    throw Error(ErrorCode::InvalidUsage,
                "MPI runs without MPI_THREAD_MULTIPLE, which the background thread needs. Start it "
                "with MPI_Init_thread at that level, or leave starting it to halay::init().");
  }
  reserve_mpis_shared_memory();
  if (job && job->size != job->local_size) survive_closed_sockets();

  int world_size = 0;
  check(MPI_Comm_size(MPI_COMM_WORLD, &world_size), "MPI_Comm_size");
  if (job && job->size && *job->size > 1 && world_size == 1) {
    throw Error(ErrorCode::InvalidSetting,
                concat("the launcher started ", *job->size, " ranks (", job->size_variable,
                       "), but MPI sees 1, so each would train alone. Use the mpirun of the MPI "
                       "that Halay was built with, or srun --mpi=pmix."));
  }
  MPI_Comm parent = members.communicator ? MPI_Comm_f2c(*members.communicator) : MPI_COMM_WORLD;
  if (parent == MPI_COMM_NULL || parent == MPI_Comm{}) {
    throw Error(ErrorCode::InvalidArgument, "init_among: the communicator is null or unknown");
  }
  if (members.ranks.empty()) return connect_over(std::make_shared<Communicator>(duplicate(parent)));
  int rank = 0, size = 0;
  check(MPI_Comm_rank(parent, &rank), "MPI_Comm_rank");
  check(MPI_Comm_size(parent, &size), "MPI_Comm_size");
  check_list(members.ranks, rank, size);
  return connect_over(among(parent, members.ranks, rank, awaited));
}

void require_not_finalized() {
  if (is_finalized()) throw Error(ErrorCode::InvalidUsage, "init() was called after MPI_Finalize");
}

bool is_finalized() {
  return ask(MPI_Finalized, "MPI_Finalized");
}

bool suits_launcher() {
#ifdef OPEN_MPI
  return any_is_set({"PMIX_RANK"});
#else
  return any_is_set({"PMI_RANK", "PMI_ID"});
#endif
}

bool is_running() {
  return ask(MPI_Initialized, "MPI_Initialized") && !is_finalized();
}

std::string describe_library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING + 1> text{};
  int length = 0;
  check(MPI_Get_library_version(text.data(), &length), "MPI_Get_library_version");
  const std::string all = text.data();
  return all.substr(0, all.find_first_of(",\n"));
}

}  // namespace halay::mpi
