// Tells the timeline where forward and backward begin and end, without a call in the user's loop.
// LibTorch reports each operator to a callback. That costs time, so a callback is there only until
// it has seen enough.

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "timeline/record/stages.h"
#include "torch_ops/tracing/forward_finder.h"

namespace halay {
namespace {

using timeline::Stage;
using Context = std::unique_ptr<at::ObserverContext>;

class Listener {
 public:
  constexpr Listener(at::RecordScope scope, Context (*callback)(const at::RecordFunction&)) noexcept
      : scope_(scope), callback_(callback) {}

  void listen(bool wanted) {
    if (!wanted) {
      if (const at::CallbackHandle handle = handle_.exchange(0)) at::removeCallback(handle);
    } else if (handle_ == 0) {
      handle_ = at::addGlobalCallback(at::RecordFunctionCallback(callback_).scopes({scope_}));
    }
  }

 private:
  at::RecordScope scope_;
  Context (*callback_)(const at::RecordFunction&);
  std::atomic<at::CallbackHandle> handle_ = 0;
};

Context on_operator(const at::RecordFunction& call);
Context on_backward_node(const at::RecordFunction& call);
Context on_user_scope(const at::RecordFunction& call);

constinit Listener forward_listener(at::RecordScope::FUNCTION, on_operator);
constinit Listener backward_listener(at::RecordScope::BACKWARD_FUNCTION, on_backward_node);
constinit Listener c10d_listener(at::RecordScope::USER_SCOPE, on_user_scope);

constinit std::atomic<std::uint64_t> backward_passes = 0;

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

// A timeline may end in an exit handler, when LibTorch is gone. So listeners leave by themselves.
bool is_still_wanted(Listener& listener) {
  if (timeline::records_stages()) return true;
  listener.listen(false);
  return false;
}

bool is_layer(std::string_view name) {
  return name == "aten::linear" || name == "aten::convolution" || name == "aten::embedding";
}

Context on_operator(const at::RecordFunction& call) {
  const std::uint64_t node = at::sequence_number::peek();
  if (!is_still_wanted(forward_listener)) return nullptr;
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
  start.forward = with_finder([&](auto& finder) { return finder.find(first, Clock::now()); });
  return start;
}

Context on_backward_node(const at::RecordFunction& /*call*/) {
  if (!is_still_wanted(backward_listener)) return nullptr;
  if (torch::autograd::get_current_graph_task_id() < 0) return nullptr;
  if (!timeline::enter_backward(inspect_graph())) return nullptr;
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

// Each back end of torch.distributed reports its collectives under a name like "gloo:all_reduce".
Context on_user_scope(const at::RecordFunction& call) {
  if (!is_still_wanted(c10d_listener)) return nullptr;
  const std::string_view name = call.name();
  for (const std::string_view backend : {"gloo:", "nccl:", "mpi:", "ucc:", "xccl:"}) {
    if (name.starts_with(backend)) timeline::count_c10d_op();
  }
  return nullptr;
}

constexpr timeline::Probe kProbe{
    .on_stage =
        [](Stage stage) {
          with_finder([](auto& finder) { finder.reset(); });
          forward_listener.listen(stage == Stage::Other);
          backward_listener.listen(stage == Stage::Other);
          c10d_listener.listen(true);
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
}  // namespace halay
