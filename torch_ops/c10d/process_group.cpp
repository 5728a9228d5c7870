// A group's start and end, and its calls that move no tensors between all ranks.

#include <halay/torch/process_group.h>

#include "support/text.h"
#include "torch_ops/c10d/communicator.h"
#include "torch_ops/c10d/reconfiguration.h"
#include "torch_ops/c10d/store.h"

namespace halay {
namespace {

using Pointer = ProcessGroupHalay::Pointer;
using Result = ProcessGroupHalay::Result;

template <typename... Arguments>
Pointer make_group(Arguments&&... arguments) {
  return c10::make_intrusive<ProcessGroupHalay>(
      std::make_shared<dist::Communicator>(std::forward<Arguments>(arguments)...));
}

// A runtime keeps its store in case this rank hosts it, and ends in the background. But a group's
// store is its caller's to keep, who must know when its port is free again.
struct BorrowedStore final : KeyValueStore {
  std::shared_ptr<KeyValueStore> store;

  void set(const std::string& key, const std::string& value) override { store->set(key, value); }
  std::optional<std::string> find(const std::string& key) override { return store->find(key); }
};

Result launch_paired(dist::Communicator& group, const dist::Communicator::Call& call, int peer,
                     int tag) {
  return group.launch(call, [&](dist::Operands& operands) {
    const bool sends = call.collective == Collective::Send;
    const at::Tensor& tensor = operands.only(sends ? call.inputs : call.outputs);
    operands.describe(tensor);
    operands.call.signature.root = peer;
    operands.call.tag = tag;
    if (sends) {
      operands.call.input = operands.read(tensor);
    } else {
      operands.call.output = operands.write(tensor);
    }
  });
}

}  // namespace

Pointer ProcessGroupHalay::create(Timeout timeout) {
  return make_group(std::make_shared<Runtime>(), timeout);
}

Pointer ProcessGroupHalay::create(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                                  Timeout timeout, const std::optional<Settings>& settings) {
  const auto borrowed = std::make_shared<BorrowedStore>();
  borrowed->store = detail::adapt_store(store);
  auto runtime = std::make_shared<Runtime>(Rendezvous{borrowed, rank, size, timeout}, settings);
  borrowed->store = nullptr;
  return make_group(std::move(runtime), timeout);
}

Pointer ProcessGroupHalay::new_group(const std::vector<int>& ranks, Timeout timeout) const {
  return make_group(*current(), ranks, timeout);
}

ProcessGroupHalay::ProcessGroupHalay(std::shared_ptr<dist::Communicator> group)
    : c10d::Backend(group->rank(), group->size()), group_(std::move(group)) {
  init();
}

c10::intrusive_ptr<c10d::Backend> ProcessGroupHalay::split(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, const std::vector<int>& ranks,
    const c10::intrusive_ptr<Options>& options) {
  if (std::ranges::count(ranks, rank_) == 0) return nullptr;
  std::vector<int> in_job;
  for (const int rank : ranks) {
    if (rank < 0 || rank >= size_)
      throw Error(ErrorCode::InvalidArgument,
                  concat("split: there is no rank ", rank, " in a group of ", size_));
    in_job.push_back(current()->in_job(rank));
  }
  return new_group(in_job, options ? options->timeout : timeout());
}

c10::intrusive_ptr<c10d::Backend::Options> ProcessGroupHalay::getBackendOptions() {
  return c10::make_intrusive<Options>(getBackendName(), timeout());
}

Result ProcessGroupHalay::send(Tensors& tensors, int peer, int tag) {
  return launch_paired(*current(), {Collective::Send, {c10d::OpType::SEND, "halay:send"}, tensors},
                       peer, tag);
}

Result ProcessGroupHalay::recv(Tensors& tensors, int peer, int tag) {
  return launch_paired(*current(),
                       {Collective::Receive, {c10d::OpType::RECV, "halay:recv"}, {}, tensors}, peer,
                       tag);
}

Result ProcessGroupHalay::recvAnysource(Tensors& tensors, int tag) {
  return launch_paired(
      *current(),
      {Collective::Receive, {c10d::OpType::RECVANYSOURCE, "halay:recvAnySource"}, {}, tensors},
      kAnyRank, tag);
}

Result ProcessGroupHalay::barrier(const c10d::BarrierOptions& options) {
  return current()->launch({Collective::Barrier,
                            {c10d::OpType::BARRIER, "halay:barrier"},
                            {},
                            {},
                            options.timeout,
                            options.asyncOp},
                           [](dist::Operands&) {});
}

void ProcessGroupHalay::monitoredBarrier(const c10d::BarrierOptions& options,
                                         bool /*wait_all_ranks*/) {
  c10d::BarrierOptions blocking = options;
  blocking.asyncOp = false;
  if (blocking.timeout == Timeout(0)) blocking.timeout = Timeout(1);
  barrier(blocking);
}

void ProcessGroupHalay::startCoalescing() {
  current()->start_coalescing();
}

Result ProcessGroupHalay::endCoalescing() {
  return current()->end_coalescing();
}

void ProcessGroupHalay::setTimeout(Timeout timeout) {
  if (reconfiguration_) reconfiguration_->set_timeout(timeout);
  if (const auto group = find_group()) group->set_timeout(timeout);
}

std::uint64_t ProcessGroupHalay::getSequenceNumberForGroup() {
  const auto group = find_group();
  return group ? group->calls() : 0;
}

void ProcessGroupHalay::abort() {
  if (const auto group = find_group()) group->abort();
}

void ProcessGroupHalay::shutdown() {
  if (const auto group = find_group()) group->shutdown();
}

}  // namespace halay
