#include "torch_ops/optimizer/core/exposed.h"

#include <halay/holds.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <thread>

#include "support/clock.h"
#include "support/text.h"
#include "torch_ops/optimizer/core/per_runtime.h"

namespace halay::detail {
namespace {

// Sequentially consistent: a thread that frees sees the stop, or the stop sees that thread.
std::atomic<bool> may_free_sources = true;
std::atomic<int> sources_being_freed = 0;

void free_source(const Source* source) {
  ++sources_being_freed;
  if (may_free_sources) delete source;
  --sources_being_freed;
}

struct SourceCounts {
  std::mutex mutex;
  std::map<std::string, int> by_name;
};

// An op's name can come again: in another set, after a join, or from the same optimizer. A source
// that had it may still be answering then.
std::string unique_source_name(const OptimizerContext& context, std::string_view stem) {
  const std::string name =
      concat(context.op_name(stem), '.', context.set_id, '.', context.runtime.joins());
  const auto counts = state_of<SourceCounts>(context.runtime);
  const std::scoped_lock lock(counts->mutex);
  return concat(name, '.', ++counts->by_name[name]);
}

}  // namespace

Exposed::Exposed(const OptimizerContext& context, std::string_view stem, Source source)
    : runtime_(&context.runtime),
      global_set_(runtime_->process_set(0)),
      name_(unique_source_name(context, stem)) {
  std::shared_ptr<const Source> shared(new Source(std::move(source)), free_source);
  runtime_->expose(name_, shared);
  // So that no rank asks too early, and none waits for a rank in join() to let go.
  const Work meeting = runtime_->run(
      {.name = context.op_name(concat(stem, ".exposed")),
       .signature = {.collective = Collective::Barrier, .process_set = context.set_id}});
  ranks_ = context.members;
  std::erase_if(ranks_, [&](int rank) { return std::ranges::count(meeting.absent(), rank) > 0; });
  hold_ = hold_together(*runtime_, name_, ranks_, std::move(shared));
}

std::vector<std::string> Exposed::fetch(std::span<const int> ranks,
                                        std::string_view question) const {
  if (global_set_.id() < 0) {
    throw Error(ErrorCode::InvalidUsage,
                concat("the other ranks hold parts of this optimizer's state, and the runtime has "
                       "been shut down.",
                       kNewLine, "Save the optimizer before shutdown()."));
  }
  return runtime_->fetch(ranks, name_, question);
}

void stop_freeing_sources() {
  may_free_sources = false;
  // With a limit, since the child of a fork may have inherited a count.
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  while (sources_being_freed > 0 && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

}  // namespace halay::detail
