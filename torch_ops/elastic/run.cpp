#include <c10/util/ScopeExit.h>
#include <halay/rounds.h>

#include <algorithm>
#include <cstdlib>

#include "torch_ops/elastic/call_order.h"
#include "torch_ops/elastic/state.h"
#include "torch_ops/elastic/trained_states.h"
#include "torch_ops/optimizer/api/carried_gradients.h"

namespace halay::elastic {

using detail::CallOrder;
using detail::CarriedGradients;
using detail::TrainedStates;

// The training function may use other streams than this one, hence the waits for whole devices.
void State::Impl::resume(bool is_reset) {
  wait_for_devices();
  // An accumulation may go on from one call into the next.
  const bool is_new_round = is_reset || CallOrder::get().is_newcomer();
  if (is_new_round) drop_gradients();
  TrainedStates& trained = TrainedStates::get();
  if (is_elastic_job()) trained.agree_on_present(view);
  std::vector<at::Tensor> carrying = parameters();
  if (is_new_round) std::ranges::move(trained.sync_earlier(view), std::back_inserter(carrying));
  sync(held_.is_that_of_root());
  if (is_elastic_job()) CarriedGradients::get().put_back(carrying);
  vote();  // On a GPU, only this shows that the sync has not been aborted.
  save();
  if (is_elastic_job()) trained.note_resumed(view, CallOrder::get().call());
  wait_for_devices();
  note_resumed();
  CarriedGradients::get().note_resumed();
  held_.note_resumed();
  gate_ = {};
}

bool State::Impl::run(std::optional<std::int64_t> position, const std::function<void()>& train) {
  if (!train) throw Error(ErrorCode::InvalidArgument, "elastic::run: the function is empty");
  if (is_running_)
    throw Error(ErrorCode::InvalidUsage, "elastic::run is running with this state already");
  runtime();  // Throws before init().
  is_running_ = true;
  const auto end = c10::make_scope_exit([&] { is_running_ = false; });
  CallOrder& order = CallOrder::get();
  if (is_elastic_job()) order.begin(position, train.target_type().name());
  const auto skips = [&] {
    if (!order.skip_if_behind()) return false;
    TrainedStates::get().note_skipped(view, order.call());
    return true;
  };
  if (order.has_skipped() && skips()) return false;
  CarriedGradients::get().forget_closed();
  held_ = {};

  // The first sync can fail too. A newcomer also gets its copy's memory while the others train on.
  save();
  if (!enter()) std::exit(0);
  for (bool is_reset = false;; is_reset = !order.is_newcomer()) {
    try {
      // By position, since a callback may add another.
      const std::size_t callbacks = is_reset ? reset_callbacks.size() : 0;
      for (std::size_t i = 0; i < callbacks; ++i) {
        const std::function<void()> callback = reset_callbacks[i];
        callback();
      }
      if ((is_reset || order.is_newcomer()) && !order.has_skipped())
        TrainedStates::get().share_records(order.is_newcomer());
      if (is_elastic_job()) order.learn_place_of_job();
      if (skips()) {
        skip_call();
        return false;
      }
      resume(is_reset);
      order.note_resumed();
      train();
      if (is_elastic_job()) {
        CarriedGradients::get().finish_call(parameters());
        TrainedStates::get().note_finished(view, order.call());
      } else {
        finish();
      }
      return true;
    } catch (const HostsUpdatedInterrupt&) {  // NOLINT(bugprone-empty-catch): it has just saved.
    } catch (const Error& error) {
      if (!is_recoverable(error)) throw;
      abandon(error.reason());
      wait_for_devices();
      restore();
    }
    if (!rejoin()) std::exit(0);
  }
}

void run(State& state, const std::function<void()>& train) {
  state.impl_->run(std::nullopt, train);
}

bool run(State& state, std::int64_t position, const std::function<void()>& train) {
  return state.impl_->run(position, train);
}

}  // namespace halay::elastic
