// Tells the timeline where forward and backward begin and end, without a call in the user's loop.
// LibTorch reports each operator to a callback. That costs time, so a callback is there only until
// it has seen enough.

#include "torch_ops/tracing/stage_probe.h"

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "timeline/record/stages.h"
#include "torch_ops/tracing/forward_finder.h"
#include "torch_ops/tracing/listener.h"
#include "torch_ops/tracing/scope_probe.h"
#include "torch_ops/tracing/script_inspector.h"

namespace halay {
namespace {

using detail::Listener;
using timeline::Stage;
using Context = Listener::Context;

Context on_operator(const at::RecordFunction& call);
Context on_backward_node(const at::RecordFunction& call);

constinit Listener forward_listener(at::RecordScope::FUNCTION, on_operator);
constinit Listener backward_listener(at::RecordScope::BACKWARD_FUNCTION, on_backward_node);

constinit std::atomic<std::uint64_t> backward_passes = 0;
// Graph tasks. A reentrant checkpoint runs further ones within that of the backward pass.
constinit std::atomic<int> outermost_task = -1, task_with_futures = -1;

struct SharedFinder {
  std::mutex mutex;  // Taken after the lock of the stages.
  detail::ForwardFinder finder;
};

SharedFinder& shared_finder() {
  static auto* const instance = new SharedFinder;  // Never destroyed: threads may outlive it.
  return *instance;
}

template <typename Action>
auto with_finder(Action action) {
  const std::scoped_lock lock(shared_finder().mutex);
  return action(shared_finder().finder);
}

bool is_layer(std::string_view name) {
  return name == "aten::linear" || name == "aten::convolution" || name == "aten::embedding";
}

Context on_operator(const at::RecordFunction& call) {
  const std::uint64_t node = at::sequence_number::peek();
  if (!forward_listener.is_still_wanted()) return nullptr;
  const bool layer = is_layer(call.name());
  // A data loader's threads have made no node. Nor has a frozen layer before the first backward.
  if (node == 0 && (!layer || backward_passes > 0)) return nullptr;
  if (!with_finder([&](auto& finder) { return finder.see(node, layer, Clock::now()); })) {
    forward_listener.listen(false);
  }
  return nullptr;
}

timeline::BackwardStart inspect_graph() {
  constexpr unsigned kPassesBetweenCounts = 16;
  const bool counts = backward_passes++ % kPassesBetweenCounts == 0;
  timeline::BackwardStart start{.forward = {}, .threads = at::get_num_threads()};
  std::uint64_t first = UINT64_MAX;
  for (const torch::autograd::Node* node :
       *torch::autograd::get_current_graph_task_nodes_in_graph()) {
    first = std::min(first, node->sequence_nr());
    const auto* leaf =
        counts ? dynamic_cast<const torch::autograd::AccumulateGrad*>(node) : nullptr;
    if (leaf != nullptr)
      start.gradient_bytes += leaf->variable.numel() * leaf->variable.element_size();
  }
  const detail::ScriptInspector* inspector = detail::script_inspector();
  if (counts && inspector != nullptr) start.place = inspector->find_place();
  start.forward = with_finder([&](auto& finder) { return finder.find(first, Clock::now()); });
  return start;
}

Context on_backward_node(const at::RecordFunction& /*call*/) {
  if (!backward_listener.is_still_wanted()) return nullptr;
  if (torch::autograd::get_current_graph_task_id() < 0) return nullptr;
  if (!timeline::enter_backward(inspect_graph())) return nullptr;
  outermost_task = torch::autograd::get_current_graph_task_id();
  // A backward that throws destroys its callbacks without calling them.
  struct End {
    bool done = false;
    void run() {
      if (!std::exchange(done, true)) timeline::leave_backward();
    }
    ~End() { run(); }
  };
  // The second callback runs after all others, such as DDP's wait for its gradients.
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback(
      [&engine, end = std::make_shared<End>()] { engine.queue_callback([end] { end->run(); }); });
  return nullptr;
}

constexpr timeline::Probe kProbe{
    .on_stage =
        [](Stage stage) {
          with_finder([](auto& finder) { finder.reset(); });
          const bool may_run_model = stage == Stage::Other || stage == Stage::PlainUpdate;
          forward_listener.listen(may_run_model);
          backward_listener.listen(may_run_model);
          detail::watch_user_scopes();
        },
    .on_span =
        [](timeline::Time begin) {
          with_finder([&](auto& finder) { finder.forget_layers(begin); });
        },
    .count_nodes = [] { return static_cast<std::int64_t>(at::sequence_number::peek()); }};

[[maybe_unused]] const bool probe_is_set = []() noexcept {
  timeline::set_probe(kProbe);
  return true;
}();

}  // namespace

// DDP queues its own callback only after it has got its last future, so that one runs between
// these.
void detail::expect_future_wait() {
  if (!timeline::records_stages()) return;
  const int task = torch::autograd::get_current_graph_task_id();
  if (task < 0 || task_with_futures.exchange(task) == task) return;
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine, task] {
    timeline::begin_future_wait(/*ends_backward=*/task == outermost_task);
    engine.queue_callback(timeline::end_future_wait);
  });
}

}  // namespace halay
