#include "runtime/tracing/process_description.h"

#include <unistd.h>

#include <utility>
#include <vector>

#include "runtime/core/launch_environment.h"
#include "support/cores.h"
#include "support/environment.h"
#include "support/language.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

timeline::List list_threads(const std::vector<Core>& cores) {
  timeline::List list;
  for (const Core& core : cores) {
    for (const int cpu : core) list.add(cpu);
  }
  return list;
}

}  // namespace

timeline::Args describe_process(const Membership& membership) {
  timeline::Args args;
  args.add("ranks", membership.place.size).add("host", membership.host_name);
  args.add("machine", membership.machine);
  args.add("fusion_threshold", static_cast<std::int64_t>(membership.settings.fusion_threshold));
  args.add("sees_autograd", timeline::has_probe() ? 1 : 0);
  args.add("language", name_of(program_language()));
  // These make OpenMP confine the first thread, whose cores then say nothing about the others'.
  if (any_is_set({"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"})) return args;
  const std::vector<Core> own = allowed_cores(getpid());
  args.add("cores", std::ssize(own)).add("cpus", list_threads(own));
  return std::move(args.add("launcher_cpus", list_threads(allowed_cores(find_launcher()))));
}

}  // namespace halay
