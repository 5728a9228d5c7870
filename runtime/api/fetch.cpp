// Reading from other ranks without their calling anything.

#include <halay/holds.h>
#include <halay/runtime.h>

#include <algorithm>

#include "runtime/api/instances.h"
#include "runtime/engine/engine.h"
#include "support/text.h"

namespace halay {

void Runtime::expose(const std::string& name, std::weak_ptr<const Source> source) {
  engine_->require_own_process();
  engine_->sources()->expose(name, std::move(source));
}

std::vector<std::string> Runtime::fetch(std::span<const int> ranks, const std::string& name,
                                        std::string_view question) {
  static std::atomic<std::int64_t> last_tag = 0;
  engine_->require_own_process();
  engine_->queue().check_open();
  for (const int rank : ranks) {
    if (rank >= 0 && rank < place().size && rank != place().rank) continue;
    throw Error(ErrorCode::InvalidArgument,
                concat("fetch ", quote(name), ": rank ", rank, " is no other rank of this job of ",
                       place().size));
  }

  std::vector<std::pair<Work, std::shared_ptr<Fetch>>> pending;
  for (const int rank : ranks) {
    const std::int64_t tag = ++last_tag;
    auto fetch = std::make_shared<Fetch>(Fetch{Sources::question_of(tag, name, question)});
    Request request{
        .signature = {.collective = Collective::Receive, .dtype = DataType::UInt8, .root = rank},
        .owner = fetch,  // The op stays in flight if the wait is interrupted.
        .tag = tag};
    request.signature.shape = {0};
    request.signature.origin.place = name;
    Work work(engine_, engine_->submit(request, /*will_wait=*/true, fetch.get()));
    pending.emplace_back(std::move(work), std::move(fetch));
  }

  std::vector<std::string> answers;
  for (auto& [work, fetch] : pending) {
    work.wait();
    answers.push_back(std::move(fetch->answer));
  }
  return answers;
}

std::shared_ptr<void> hold_together(Runtime& runtime, std::string name, std::vector<int> ranks,
                                    std::shared_ptr<const void> held) {
  Engine& engine = Instances::engine_of(runtime);
  engine.require_own_process();
  if (std::ranges::count(ranks, runtime.place().rank) != 1) {
    throw Error(ErrorCode::InvalidArgument,
                concat("hold_together ", quote(name), ": this rank must be listed once"));
  }
  return {nullptr,
          [sources = engine.sources(), generation = fork_generation(), name = std::move(name),
           ranks = std::move(ranks), held = std::move(held)](void* /*nothing*/) mutable {
            // The child of a fork has no part in the job, and may find the lock taken for good.
            if (generation != fork_generation()) return;
            sources->let_go(name, std::move(ranks), std::move(held));
          }};
}

}  // namespace halay
