#include "runtime/job/announced_store.h"

#include <halay/error.h>
#include <halay/hooks.h>

#include <map>

#include "runtime/core/launch_environment.h"
#include "runtime/core/process.h"
#include "runtime/transport/mpi/job.h"
#include "runtime/transport/start_wait.h"
#include "support/environment.h"
#include "support/text.h"
#include "support/thread.h"

namespace halay {
namespace {

using StoreTask = Task<std::shared_ptr<KeyValueStore>>;

// A store stays open for the next init(). If rank 0 closed the one that it hosts, a faster rank
// could connect to it just before.
struct OpenStore {
  std::optional<StoreTask> opening;  // A factory blocks, so it runs where it can be left behind.
  std::shared_ptr<KeyValueStore> store;
};

[[noreturn]] void refuse_announced(const AnnouncedJob& job, const std::string& reason) {
  throw Error(ErrorCode::InvalidSetting,
              concat("WORLD_SIZE and RANK announce a job of ", job.size, " ranks, but ", reason,
                     '.', kNewLine, "You can also start the job with \"halayrun -np ", job.size,
                     " PROGRAM\", or with mpirun or srun. To run alone, unset WORLD_SIZE."));
}

StoreAddress find_store(const AnnouncedJob& job) {
  if (job.rank < 0 || job.rank >= job.size) refuse_announced(job, concat("RANK is ", job.rank));
  for (const char* name : {"MASTER_ADDR", "MASTER_PORT"}) {
    if (!any_is_set({name}))
      refuse_announced(job, concat(name, " is not set, so they cannot meet"));
  }
  // Python's halay sets this where the ranks are to meet over MPI, whose absence is then the cause.
  if (variable("MASTER_PORT") == "0" && !is_in_direct_job() && !any_is_set({"TORCHELASTIC_RUN_ID"}))
    mpi::prepare({});
  const int port = number_in("MASTER_PORT").value_or(0);
  if (port < 1 || port > 65535 || std::to_string(port) != variable("MASTER_PORT"))
    refuse_announced(
        job, concat("MASTER_PORT is ", quote(variable("MASTER_PORT")), ", which is no port"));
  return {variable("MASTER_ADDR"), port,
          job.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True"};
}

}  // namespace

Rendezvous open_announced_store(const AnnouncedJob& job, const Settings& settings) {
  const StoreAddress address = find_store(job);
  const StoreFactory factory = store_factory();
  if (factory == nullptr)
    refuse_announced(
        job, "they meet through LibTorch's store, and this program does not link halay::torch");

  const std::chrono::milliseconds limit = start_limit(settings);
  const std::string where = concat("the store at ", address.host, ':', address.port);
  OpenStore& open = of_this_process<std::map<std::string, OpenStore>>()[where];
  if (!open.store) {
    if (!open.opening) open.opening.emplace("halay-store", [=] { return factory(address); });
    StartWait(job.rank, limit, settings)
        .until([&] { return open.opening->is_done(Duration(0)); },
               [&] { return where + ", which rank 0 or its launcher has to open"; },
               [&](Duration pause) { open.opening->is_done(pause); });
    try {
      open.store = open.opening->take();
    } catch (const std::exception& error) {
      const std::string text = error.what();  // Torch's go on with a backtrace.
      open.opening.reset();
      throw Error(ErrorCode::Aborted, concat("rank ", job.rank, " cannot open ", where, ": ",
                                             text.substr(0, text.find('\n'))));
    }
  }
  return {open.store, job.rank, job.size, limit};
}

}  // namespace halay
