#include "runtime/transport/mpi/module.h"

#include <dlfcn.h>
#include <halay/error.h>

#include "runtime/transport/mpi/module/connection.h"
#include "runtime/transport/mpi/module/final_meeting.h"
#include "runtime/transport/rank_list.h"

namespace halay::mpi {
namespace {

// The lowest rank that can share memory with this one.
std::string find_machine(const Communicator& world) {
  MPI_Comm shared = MPI_COMM_NULL;
  check(
      MPI_Comm_split_type(world.get(), MPI_COMM_TYPE_SHARED, world.rank(), MPI_INFO_NULL, &shared),
      "MPI_Comm_split_type");
  const auto machine = make_bootstrap(std::make_shared<Communicator>(shared));
  return allgather(*machine, std::to_string(world.rank())).front();
}

std::shared_ptr<Communicator> communicator_of(const Members& members, const Awaited& awaited) {
  MPI_Comm parent = members.communicator ? MPI_Comm_f2c(*members.communicator) : MPI_COMM_WORLD;
  if (parent == MPI_COMM_NULL || parent == MPI_Comm{}) {
    throw Error(ErrorCode::InvalidArgument, "init_among: the communicator is null or unknown");
  }
  if (members.ranks.empty()) return std::make_shared<Communicator>(duplicate(parent));
  int rank = 0, size = 0;
  check(MPI_Comm_rank(parent, &rank), "MPI_Comm_rank");
  check(MPI_Comm_size(parent, &size), "MPI_Comm_size");
  check_rank_list(members.ranks, rank, size);
  return among(parent, members.ranks, rank, awaited);
}

class MpiModule final : public Module {
 public:
  explicit MpiModule(const Callbacks& given) { callbacks = given; }

  void enter_start_thread() override { mark_start_thread(); }

  void start() override {
    int level = MPI_THREAD_SINGLE;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    final_meeting::must_finalize = true;
  }

  void attach(void (*before_finalize)()) override {
    final_meeting::call_at_finalize(before_finalize);
    int level = MPI_THREAD_SINGLE;
    check(MPI_Query_thread(&level), "MPI_Query_thread");
    if (level >= MPI_THREAD_MULTIPLE) return;
    throw Error(ErrorCode::InvalidUsage,
                "MPI runs without MPI_THREAD_MULTIPLE, which the background thread needs. Start it "
                "with MPI_Init_thread at that level, or leave starting it to halay::init().");
  }

  int world_size() override {
    int size = 0;
    check(MPI_Comm_size(MPI_COMM_WORLD, &size), "MPI_Comm_size");
    return size;
  }

  JobConnection connect(const Members& members, bool spans_hosts, const Awaited& awaited) override {
    const std::shared_ptr<Communicator> world = communicator_of(members, awaited);
    final_meeting::prepare(*world);
    return {make_bootstrap(world), make_transport(world, spans_hosts), find_machine(*world)};
  }

  std::string version() override { return library_version(); }

  bool must_finalize() override { return final_meeting::must_finalize; }
  void finalize() override { check(MPI_Finalize(), "MPI_Finalize"); }
  bool meet_to_finalize(Duration limit) override { return final_meeting::attend(limit); }
  void announce_work() override { final_meeting::announce_work(); }
  std::vector<int> take_working_ranks() override { return final_meeting::take_working_ranks(); }
  bool halt_start() override { return halt_start_thread(); }

  // This is Open MPI's parameter async_mpi_finalize, which no call can set once MPI runs.
  bool finalize_alone() override {
    auto* const skips_fence = static_cast<bool*>(dlsym(RTLD_DEFAULT, "ompi_async_mpi_finalize"));
    if (skips_fence != nullptr) *skips_fence = true;
    return skips_fence != nullptr;
  }
};

}  // namespace

Module* halay_mpi_module(const Callbacks* callbacks) {
  static auto* const module = new MpiModule(*callbacks);
  return module;
}

}  // namespace halay::mpi
