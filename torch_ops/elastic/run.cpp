#include <c10/util/ScopeExit.h>
#include <halay/rounds.h>
#include <halay/torch/objects.h>

#include <cstdlib>

#include "torch_ops/elastic/state.h"

namespace halay::elastic {
namespace {

// A newcomer's program starts from its top, also if the others have reached a later call of run().
void require_same_function(const std::function<void()>& train) {
  const std::string own = train.target_type().name();
  if (broadcast_object(own, 0, {.name = "halay.elastic.function"}) == own) return;
  throw Error(
      ErrorCode::InvalidUsage,
      "elastic::run: this worker has joined late, and the others run another function by "
      "now. Put all phases of training into one function, and keep the phase in the state.");
}

}  // namespace

// The training function may use other streams than this one, hence the waits for whole devices.
void run(State& state, const std::function<void()>& train) {
  State::Impl& impl = *state.impl_;
  if (!train) throw Error(ErrorCode::InvalidArgument, "elastic::run: the function is empty");
  if (impl.is_running)
    throw Error(ErrorCode::InvalidUsage, "elastic::run is running with this state already");
  runtime();  // Throws before init().
  impl.is_running = true;
  const auto end = c10::make_scope_exit([&] { impl.is_running = false; });

  // The first sync can fail too. A newcomer also gets its copy's memory while the others train on.
  impl.save();
  if (!enter()) std::exit(0);
  for (bool is_reset = false;; is_reset = true) {
    try {
      // By position, since a callback may add another.
      const std::size_t callbacks = is_reset ? impl.reset_callbacks.size() : 0;
      for (std::size_t i = 0; i < callbacks; ++i) std::function(impl.reset_callbacks[i])();
      if (is_elastic_job()) require_same_function(train);
      impl.wait_for_devices();
      impl.drop_gradients();
      impl.sync();
      vote();  // On a GPU, only this shows that the sync has not been aborted.
      impl.save();
      impl.wait_for_devices();
      note_resumed();
      impl.gate = {};
      train();
      finish();
      return;
    } catch (const HostsUpdatedInterrupt&) {  // NOLINT(bugprone-empty-catch): it has just saved.
    } catch (const Error& error) {
      if (!is_recoverable(error)) throw;
      abandon(error.reason());
      impl.wait_for_devices();
      impl.restore();
    }
    if (!rejoin()) std::exit(0);
  }
}

}  // namespace halay::elastic
