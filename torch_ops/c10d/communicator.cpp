#include "torch_ops/c10d/communicator.h"

#include <c10/core/StreamGuard.h>
#include <halay/hooks.h>
#include <halay/traits.h>
#include <unistd.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "support/thread.h"
#include "timeline/record/stages.h"
#include "torch_ops/c10d/call_site.h"
#include "torch_ops/c10d/callback_pool.h"
#include "torch_ops/c10d/gpu_order.h"
#include "torch_ops/c10d/ops_in_flight.h"
#include "torch_ops/ops/core/launch.h"
#include "torch_ops/ops/core/sparse.h"

namespace halay::dist {
namespace {

using namespace std::chrono_literals;

constexpr Communicator::Timeout kLongestTimeout = std::chrono::years(100);
constexpr Communicator::Timeout kTimeToFinish = 2s;

void keep_until_exit(std::shared_ptr<Runtime> runtime) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<Runtime>>;
  const std::scoped_lock lock(mutex);
  kept->push_back(std::move(runtime));
}

void run_interruption_check() {
  if (const InterruptionCheck check = interruption_check()) check();
}

// Torch's allocator must see the tensor's new memory on the stream that the caller had.
void copy_sparse_result(const HandleOf<at::Tensor>& handle, const at::Tensor& tensor,
                        std::optional<c10::Stream> callers) {
  {
    const c10::OptionalStreamGuard guard(callers);
    tensor.copy_(synchronize(handle).coalesce());
  }
  if (callers) detail::wait_for_stream(*callers);
}

void copy_results(const std::vector<StagedResult>& results) {
  for (const auto& [staged, target] : results) {
    target.copy_(staged);
    detail::use_on_current_stream(staged.storage());
    detail::use_on_current_stream(target.storage());
  }
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Runtime> job, Timeout timeout)
    : job_(std::move(job)), runtime_(job_), process_(getpid()), timeout_(timeout) {
  timeline::note_c10d_use("process_group");
  let_others_exit();
}

Communicator::Communicator(const Communicator& parent, std::vector<int> ranks, Timeout timeout)
    : job_(parent.job_),
      runtime_(job_->subgroup(
          ranks, timeout > 0ms ? std::min(timeout, kLongestTimeout) : kLongestTimeout)),
      ranks_(std::move(ranks)),
      process_(getpid()),
      timeout_(timeout) {
  let_others_exit();
}

// A script may run one rank itself, and then wait for the processes of the other ranks, which wait
// for it at their exit. So a rank that is left alone leaves too. Under MPI all exit together
// anyway.
void Communicator::let_others_exit() {
  if (runtime_->transport() == "mpi") return;
  runtime_->when_deserted([known = std::weak_ptr(runtime_), is_deserted = is_deserted_] {
    *is_deserted = true;
    const Task<void> left_behind("halay-close", [known] {
      if (const std::shared_ptr<Runtime> runtime = known.lock()) runtime->shutdown();
    });
  });
}

Communicator::Result Communicator::launch(const Call& call,
                                          c10::function_ref<void(Operands&)> fill) {
  return run(call, [&](Operands& operands) {
    fill(operands);
    Request& request = operands.call;
    // On a GPU the op is in flight for as long as the runtime holds this.
    request.owner = operands.device.is_cpu()
                        ? std::shared_ptr<void>(operands.pins)
                        : std::make_shared<std::shared_ptr<Pins>>(operands.pins);
    Op::Parts parts{.work = std::make_shared<Work>(runtime_->submit(request)),
                    .device = operands.device,
                    .pins = operands.pins,
                    .owner = request.owner};
    if (!operands.staged.empty())
      parts.epilogue = std::bind_front(copy_results, std::move(operands.staged));
    return parts;
  });
}

Communicator::Result Communicator::launch_sparse_allreduce(const Call& call,
                                                           const c10d::ReduceOp& op) {
  return run(call, [&](Operands& operands) {
    const at::Tensor& tensor = call.outputs.front();
    operands.set_reduction(op);
    if (op != c10d::ReduceOp::SUM && op != c10d::ReduceOp::AVG)
      operands.refuse("a sparse tensor has only SUM and AVG");
    const HandleOf<at::Tensor> handle = detail::launch_sparse_allreduce(
        *runtime_, tensor.detach().coalesce(), {.op = operands.call.signature.op}, operands.call);
    std::optional<c10::Stream> stream;
    if (tensor.is_cuda()) stream = detail::current_torch_stream(tensor.device());
    return Op::Parts{.work = {handle.op.state(), &detail::work_of(handle.op)},
                     .device = tensor.device(),
                     .epilogue = std::bind_front(copy_sparse_result, handle, tensor, stream)};
  });
}

Communicator::Result Communicator::run(const Call& call, Submit submit) {
  const bool is_paired = traits_of(call.collective).paired;
  std::string place = find_call_site();
  Operands operands(call.collective);
  Request& request = operands.call;
  if (place.empty()) place = std::string_view(call.kind.title).substr(sizeof("halay"));
  request.signature.origin.place = std::move(place);
  if (*is_deserted_) {
    throw Error(
        ErrorCode::RankLeft,
        operands.call.label() + " needs the other ranks of its group, which have all left the job");
  }
  const Timeout timeout = call.timeout > 0ms ? call.timeout : timeout_.load();
  // torch's default is also Halay's, and leaves the limit to HALAY_STALL_SHUTDOWN_TIME_SECONDS.
  if (timeout != kBackendDefaultTimeout)
    request.timeout = std::clamp(timeout, 0ms, kLongestTimeout);
  request.speculative = is_paired;
  request.more_follows = !call.is_async;  // The wait below drives it.
  if (is_callback_thread()) let_next_callback_start();

  // A send or a receive must never wait for an earlier op, which may be waiting for it.
  CallWork::Parts parts{.outputs = call.outputs.vec(), .pins = operands.pins};
  Extents extents;
  if (!is_paired) {
    for (const at::Tensor& tensor : call.inputs) extents.push_back(extent_of(tensor, false));
    for (const at::Tensor& tensor : call.outputs) extents.push_back(extent_of(tensor, true));
    await_hooks();
    parts.earlier = await_conflicts(call, extents);
    parts.hook_order = hook_order_;
  }
  const at::TensorList tensors = call.inputs.empty() ? call.outputs : call.inputs;
  const bool is_on_gpu =
      !is_paired && !tensors.empty() && tensors.front().defined() && tensors.front().is_cuda();
  if (is_on_gpu) request.follows = GpuOrder::get().await_other_groups(runtime_.get());

  auto work = c10::make_intrusive<CallWork>(rank(), call.kind, tensors);
  Op::Parts submitted = submit(operands);
  request.owner = nullptr;
  const bool has_epilogue = submitted.epilogue != nullptr;
  const auto op = std::make_shared<Op>(std::move(submitted));
  if (is_on_gpu) {
    gpu_ = static_cast<unsigned char>(op->device().index());
    GpuOrder::get().add(runtime_.get(), op);
  }
  if (has_epilogue && call.is_async) when_complete(op, [op] { op->wait(); });
  parts.ops.push_back(op);
  parts.number = is_paired ? calls_.load() : ++calls_;
  if (!is_paired && (call.is_async || is_on_gpu))
    OpsInFlight::get().add(runtime_.get(), op, extents);
  {
    const std::scoped_lock lock(mutex_);
    if (coalesced_) {
      coalesced_->ops.push_back(op);
      std::ranges::copy(parts.outputs, std::back_inserter(coalesced_->outputs));
    }
  }
  work->start(std::move(parts));
  if (!call.is_async) work->wait(kNoTimeout);
  return work;
}

void Communicator::await_hooks() {
  if (hook_order_->is_free() || is_callback_thread()) return;
  timeline::begin_future_wait(/*ends_backward=*/false);
  while (!hook_order_->wait_for(50ms)) run_interruption_check();
  timeline::end_future_wait();
}

// Returns the ops that a barrier has yet to wait for.
Ops Communicator::await_conflicts(const Call& call, const Extents& extents) {
  const bool is_barrier = call.collective == Collective::Barrier;
  OpsInFlight& in_flight = OpsInFlight::get();
  Ops earlier =
      is_barrier ? in_flight.of_group(runtime_.get()) : in_flight.in_conflict_with(extents);
  if (is_barrier && gpu_ < 0) return earlier;
  for (const auto& op : earlier) op->wait();
  // As under NCCL, ranks leave a barrier only when every rank's stream has reached it.
  if (is_barrier)
    detail::current_torch_stream({at::kCUDA, static_cast<at::DeviceIndex>(gpu_)}).synchronize();
  return {};
}

void Communicator::start_coalescing() {
  const std::scoped_lock lock(mutex_);
  if (!coalesced_) coalesced_.emplace();
}

Communicator::Result Communicator::end_coalescing() {
  auto work = c10::make_intrusive<CallWork>(
      rank(), CallKind{c10d::OpType::COALESCED, "halay:coalesced"}, at::TensorList());
  const std::scoped_lock lock(mutex_);
  work->start(std::exchange(coalesced_, std::nullopt).value_or(CallWork::Parts{}));
  return work;
}

void Communicator::abort() {
  if (runtime_->running()) runtime_->abort();
  shutdown();
}

bool Communicator::leave() {
  if (!runtime_->running()) return false;
  runtime_->leave();
  return true;
}

// A rank that has not left may still be finishing an op in which this one has done its part.
void Communicator::abort_after_leaving() {
  if (is_shut_down_ || *is_deserted_) {
    shutdown();
  } else if (!OpsInFlight::get().of_group(runtime_.get()).empty()) {
    runtime_->abort();
    shutdown();
  } else if (!is_shut_down_.exchange(true)) {
    const Task<void> left_behind("halay-close", [runtime = runtime_] {
      const Task<void> closing("halay-close", [runtime] { runtime->shutdown(); });
      if (!closing.is_done(kTimeToFinish)) runtime->abort();
    });
  }
}

// Scripts destroy their groups at different times, and also on their way out with an exception.
// So the wait for the other ranks has a thread of its own.
void Communicator::shutdown() {
  if (is_shut_down_.exchange(true) || getpid() != process_) return;
  // The interpreter is ending, and only the exit status tells whether to wait for the others.
  if (are_callbacks_stopped()) {
    keep_until_exit(runtime_);
    return;
  }
  runtime_->leave();
  const Task<void> left_behind("halay-close", [runtime = runtime_] { runtime->shutdown(); });
}

}  // namespace halay::dist
