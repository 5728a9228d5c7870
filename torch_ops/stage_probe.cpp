// Tells the timeline where forward and backward begin and end, without a call in the user's loop.
// LibTorch reports each operator to a callback. That costs time, so a callback is there only until
// it has seen the stage that it waits for.

#include <ATen/Parallel.h>
#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include "timeline/stages.h"

namespace halay {
namespace {

using timeline::Stage;
using Context = std::unique_ptr<at::ObserverContext>;

class Listener {
 public:
  constexpr Listener(at::RecordScope scope, Context (*callback)(const at::RecordFunction&))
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

constinit Listener forward_listener(at::RecordScope::FUNCTION, on_operator);
constinit Listener backward_listener(at::RecordScope::BACKWARD_FUNCTION, on_backward_node);
std::atomic<std::uint64_t> stages_seen = 0;

// A timeline may end in an exit handler, when LibTorch is gone. So listeners leave by themselves.
bool is_still_wanted(Listener& listener) {
  if (timeline::records_stages()) return true;
  listener.listen(false);
  return false;
}

// A model's frozen part, or an evaluation, builds no graph.
bool is_layer(std::string_view name) {
  return name == "aten::linear" || name == "aten::convolution" || name == "aten::embedding";
}

Context on_operator(const at::RecordFunction& call) {
  if (!is_still_wanted(forward_listener)) return nullptr;
  // Each thread numbers the autograd nodes that it makes.
  thread_local std::uint64_t stage = 0, first_node = 0;
  const std::uint64_t node = at::sequence_number::peek(), now = stages_seen;
  if (std::exchange(stage, now) != now) first_node = node;
  if (node != first_node || is_layer(call.name())) {
    timeline::change_stage(Stage::Other, Stage::Forward, at::get_num_threads());
  }
  return nullptr;
}

Context on_backward_node(const at::RecordFunction& /*call*/) {
  if (!is_still_wanted(backward_listener)) return nullptr;
  if (torch::autograd::get_current_graph_task_id() < 0) return nullptr;
  if (timeline::enter_stage(Stage::Backward, at::get_num_threads()) == Stage::Backward)
    return nullptr;
  // A backward that throws destroys its callbacks without calling them.
  struct End {
    bool done = false;
    void run() {
      if (!std::exchange(done, true)) timeline::change_stage(Stage::Backward, Stage::Other);
    }
    ~End() { run(); }
  };
  torch::autograd::Engine::get_default_engine().queue_callback(
      [end = std::make_shared<End>()] { end->run(); });
  return nullptr;
}

void on_stage(Stage stage) {
  ++stages_seen;
  forward_listener.listen(stage == Stage::Other);
  backward_listener.listen(stage == Stage::Other || stage == Stage::Forward);
}

[[maybe_unused]] const bool probe_is_set = (timeline::set_probe(on_stage), true);

}  // namespace
}  // namespace halay
