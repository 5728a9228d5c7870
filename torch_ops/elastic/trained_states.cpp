#include "torch_ops/elastic/trained_states.h"

#include <c10/core/InferenceMode.h>
#include <halay/torch/objects.h>

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/elastic/transfer.h"
#include "torch_ops/elastic/walks/walks.h"

namespace halay::detail {
namespace {

using Call = TrainedStates::Call;

constexpr Call kNever{std::numeric_limits<std::int64_t>::max(), 0};

struct RegisteredLister final : Walker {
  explicit RegisteredLister(const Walk& walk) { walk(*this); }

  void label(std::string_view /*name*/, std::string_view /*fact*/,
             std::int64_t /*number*/) override {}
  void tensor(at::Tensor& tensor, Holding holding, const at::Tensor& /*neighbour*/) override {
    if (holding == Holding::Registered && seen.insert(tensor.unsafeGetTensorImpl()).second)
      tensors.push_back(tensor);
  }

  std::vector<at::Tensor> tensors;
  std::unordered_set<const void*> seen;
};

// The ranks that have an earlier state.
struct Owners {
  std::vector<int> holding, lacking;
};

[[noreturn]] void refuse_to_lack(Call call, std::string_view reason) {
  throw Error(ErrorCode::InvalidUsage,
              concat("elastic::run: this worker has joined late, and lacks the state that the job "
                     "has trained at position ",
                     call.first, ". ", reason));
}

constexpr std::string_view kNeedsAllRanks =
    "Its handlers and generators need all ranks, and not all of them have it.";

}  // namespace

TrainedStates& TrainedStates::get() {
  static auto* const instance = new TrainedStates;  // Never destroyed, as the allocator may be.
  return *instance;
}

TrainedStates::View TrainedStates::Trained::intact_state() const {
  const bool has_lost_one =
      std::ranges::any_of(modules, [](const auto& module) { return module.expired(); });
  return has_lost_one ? nullptr : state.lock();
}

std::vector<at::Tensor> TrainedStates::Trained::living_tensors() const {
  std::vector<at::Tensor> living;
  for (const WeakTensor& each : tensors) {
    if (auto strong = each.lock()) living.emplace_back(std::move(strong));
  }
  return living;
}

void TrainedStates::Trained::walk(Walker& walker) const {
  if (const View whole = intact_state()) {
    whole->walk(walker);
    return;
  }
  for (const auto& each : modules) {
    if (const auto module = each.lock()) walk_module(walker, *module);
  }
  for (at::Tensor& tensor : living_tensors()) {
    walker.label({}, "a tensor of an earlier state");
    walker.tensor(tensor, Holding::Registered, tensor);
  }
}

TrainedStates::ByCall TrainedStates::others_than(const View& state) const {
  const RegisteredLister taken(state->walk);
  ByCall others;
  for (auto [call, each] : states_) {
    if (each.state.lock() == state) continue;
    std::erase_if(each.tensors, [&](const WeakTensor& tensor) {
      return tensor.expired() || taken.seen.contains(tensor._unsafe_get_target());
    });
    if (each.intact_state() || !each.tensors.empty()) others.emplace(call, std::move(each));
  }
  return others;
}

void TrainedStates::add(const View& state, Call call, bool is_held) {
  states_ = others_than(state);
  Trained& added = states_[call] = {state, state->modules, {}, is_held};
  for (const at::Tensor& each : RegisteredLister(state->walk).tensors)
    added.tensors.emplace_back(each.getIntrusivePtr());
}

void TrainedStates::agree_on_present(const View& state) {
  const RegisteredLister present(state->walk);
  const auto is_present = [&](const WeakTensor& tensor) {
    return present.seen.contains(tensor._unsafe_get_target());
  };
  const auto found = std::ranges::find_if(states_, [&](const auto& each) {
    const Trained& old = each.second;
    return old.is_held &&
           (old.state.lock() == state || std::ranges::any_of(old.tensors, is_present));
  });
  // The oldest call from which this rank has a piece of the state.
  const Call own = found == states_.end() ? kNever : found->first;
  const Call first = first_call_.value_or(kNever);
  const std::vector<c10::IValue> reports =
      allgather_object(std::vector{own.first, own.second, first.first, first.second},
                       {.name = "halay.elastic.held"});
  const auto call_in = [](const c10::IValue& report, std::size_t at) {
    return Call{report.toIntList()[at], report.toIntList()[at + 1]};
  };
  const auto best = std::ranges::min_element(
      reports, {}, [&](const c10::IValue& report) { return call_in(report, 0); });
  const Call oldest = call_in(*best, 0);
  // A rank that was there in that call has replaced the objects on purpose.
  const auto lacks = [&](const c10::IValue& report) {
    return oldest < call_in(report, 0) && oldest < call_in(report, 2);
  };
  is_behind_ = lacks(reports[rank()]);
  if (!lacks(reports[0])) return;
  if (rank() == 0 && !state->handlers.empty()) refuse_to_lack(oldest, kNeedsAllRanks);
  const c10::InferenceMode trainable(false);
  transfer_state(runtime(), state->walk, {.root = static_cast<int>(best - reports.begin())});
}

std::vector<at::Tensor> TrainedStates::sync_earlier(const View& present) {
  const ByCall earlier = others_than(present);
  std::vector<std::int64_t> own;
  for (const auto& [call, each] : earlier)
    own.insert(own.end(), {call.first, call.second, each.is_held ? 1 : 0});
  std::map<Call, Owners> all;
  const std::vector<c10::IValue> reports = allgather_object(own, {.name = "halay.elastic.earlier"});
  for (int reporter = 0; reporter < size(); ++reporter) {
    const std::vector<std::int64_t> report = reports[reporter].toIntVector();
    for (std::size_t i = 0; i < report.size(); i += 3) {
      Owners& owners = all[{report[i], report[i + 1]}];
      (report[i + 2] != 0 ? owners.holding : owners.lacking).push_back(reporter);
    }
  }

  const c10::InferenceMode trainable(false);
  const RegisteredLister sent(present->walk);
  std::vector<at::Tensor> common;
  for (const auto& [call, owners] : all) {
    const auto found = earlier.find(call);
    const bool is_lacking = found != earlier.end() && !found->second.is_held;
    if (owners.holding.empty()) {
      if (is_lacking) refuse_to_lack(call, "No other rank has it, so resume from a checkpoint.");
      continue;
    }
    const bool is_common = std::ssize(owners.holding) + std::ssize(owners.lacking) == size();
    if (is_common) std::ranges::move(found->second.living_tensors(), std::back_inserter(common));
    if (owners.lacking.empty()) continue;

    // The other holders keep out: they have no copy to undo an aborted broadcast.
    const int root = owners.holding.front();
    std::vector<int> ranks = owners.lacking;
    ranks.push_back(root);
    const ProcessSet among = std::ssize(ranks) == size() ? ProcessSet() : add_process_set(ranks);
    try {
      if (among.included()) {
        transfer_state(runtime(), [&](Walker& walker) { found->second.walk(walker); },
                       {.root = root, .among = among, .left_out = &sent.seen});
      }
    } catch (const Error& error) {
      if (is_lacking || error.code() != ErrorCode::Mismatch) throw;
    }
    remove_process_set(among);

    const View whole = found == earlier.end() ? nullptr : found->second.intact_state();
    if (!whole || whole->handlers.empty()) continue;
    if (is_common && root == 0) {
      for (const auto& handler : whole->handlers) handler->sync();
    } else if (is_lacking) {
      refuse_to_lack(call, kNeedsAllRanks);
    }
  }
  return common;
}

void TrainedStates::note_resumed(const View& state, Call call) {
  add(state, call, /*is_held=*/true);
  for (auto& [ignored, each] : states_) {
    if (std::exchange(each.is_held, true)) continue;
    if (const View whole = each.intact_state()) whole->save();
  }
  if (!first_call_) first_call_ = call;
  is_behind_ = false;
}

}  // namespace halay::detail
