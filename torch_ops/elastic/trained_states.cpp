#include "torch_ops/elastic/trained_states.h"

#include <c10/core/InferenceMode.h>
#include <halay/torch/objects.h>

#include <algorithm>
#include <limits>
#include <unordered_set>

#include "support/text.h"
#include "torch_ops/elastic/record.h"
#include "torch_ops/elastic/transfer.h"

namespace halay::detail {
namespace {

using Call = TrainedStates::Call;

constexpr Call kNever{std::numeric_limits<std::int64_t>::max(), 0};

constexpr std::size_t kMostRecordBytes = 16 << 20;

// A tensor that comes again is listed as undefined.
struct TensorLister final : Walker {
  explicit TensorLister(const Walk& walk) { walk(*this); }

  void label(std::string_view /*name*/, std::string_view /*fact*/,
             std::int64_t /*number*/) override {}
  void tensor(at::Tensor& tensor, Holding /*holding*/, const at::Tensor& /*neighbour*/) override {
    const bool is_new = tensor.defined() && seen.insert(tensor.unsafeGetTensorImpl()).second;
    tensors.push_back(is_new ? tensor : at::Tensor());
  }

  std::vector<at::Tensor> tensors;
  std::unordered_set<const void*> seen;
};

// The ranks that have an earlier state.
struct Owners {
  std::vector<int> holding, lacking;
  std::map<int, std::vector<std::int64_t>> living;  // For each, the places of its tensors.

  bool has(int rank, std::int64_t place) const {
    return std::ranges::binary_search(living.at(rank), place);
  }
  bool all_have(std::int64_t place) const {
    return std::ranges::all_of(living, [&](const auto& each) { return has(each.first, place); });
  }
};

// A collective. For each state, `own` has its call, whether it is held, and the list of places.
std::map<Call, Owners> gather_owners(const std::vector<std::int64_t>& own) {
  std::map<Call, Owners> all;
  const std::vector<c10::IValue> reports = allgather_object(own, {.name = "halay.elastic.earlier"});
  for (int reporter = 0; reporter < size(); ++reporter) {
    const std::vector<std::int64_t> report = reports[reporter].toIntVector();
    for (auto entry = report.begin(); entry != report.end(); entry += 4 + entry[3]) {
      Owners& owners = all[{entry[0], entry[1]}];
      (entry[2] != 0 ? owners.holding : owners.lacking).push_back(reporter);
      owners.living[reporter].assign(entry + 4, entry + 4 + entry[3]);
    }
  }
  return all;
}

// All ranks call it. The other holders keep out: they have no copy to undo an aborted broadcast.
void send_tensors(const Owners& owners, std::map<std::int64_t, at::Tensor>& tensors) {
  const int root = owners.holding.front();
  std::vector<int> ranks = owners.lacking;
  ranks.push_back(root);
  const auto walk = [&](Walker& walker) {
    for (auto& [place, tensor] : tensors) {
      if (rank() == root && !owners.has(ranks.front(), place)) continue;
      walker.label({}, "an earlier state's tensor number", place + 1);
      walker.tensor(tensor, Holding::Registered, tensor);
    }
  };
  const ProcessSet among = std::ssize(ranks) == size() ? ProcessSet() : add_process_set(ranks);
  try {
    if (among.included()) transfer_state(runtime(), walk, {.root = root, .among = among});
  } catch (const Error& error) {
    if (rank() != root || error.code() != ErrorCode::Mismatch) throw;
  }
  remove_process_set(among);
}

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

TrainedStates::ByCall TrainedStates::others_than(const View& state) const {
  const TensorLister taken(state->walk);
  ByCall others;
  for (auto [call, each] : states_) {
    if (each.state.lock() == state) continue;
    for (WeakTensor& tensor : each.tensors) {
      if (taken.seen.contains(tensor._unsafe_get_target())) tensor.reset();
    }
    if (!each.state.expired() || !std::ranges::all_of(each.tensors, &WeakTensor::expired))
      others.emplace(call, std::move(each));
  }
  return others;
}

void TrainedStates::add(const View& state, Call call, bool is_held) {
  states_ = others_than(state);
  Trained& added = states_[call] = {state, {}, is_held};
  for (const at::Tensor& each : TensorLister(state->walk).tensors)
    added.tensors.emplace_back(each.getIntrusivePtr());
}

void TrainedStates::forget_record(Call call) {
  if (const auto forgotten = records_.extract(call)) record_bytes_ -= forgotten.mapped().size();
}

void TrainedStates::share_records(bool is_newcomer) {
  const std::vector<std::string> kinds =
      allgather_object(is_newcomer ? "new" : "", {.name = "halay.elastic.newcomers"});
  if (std::ranges::all_of(kinds, &std::string::empty)) return;
  RecordWriter writer;
  if (rank() == 0) {
    writer.pass(records_.size());
    for (auto& [call, record] : records_) {
      writer.pass(call.first);
      writer.pass(call.second);
      writer.text(record);
    }
  }
  const std::string all = broadcast_object(writer.record(), 0, {.name = "halay.elastic.records"});
  if (!is_newcomer) return;
  records_.clear();
  record_bytes_ = 0;
  RecordReader reader(all, RecordReader::Source::AnotherRank);
  for (std::size_t left = reader.pass(std::size_t{}); left > 0; --left) {
    Call call;
    reader.values(call.first, call.second);
    reader.text(records_[call]);
    record_bytes_ += records_[call].size();
  }
}

void TrainedStates::note_skipped(const View& state, Call call) {
  if (const auto found = records_.find(call); found != records_.end()) {
    const c10::InferenceMode trainable(false);
    const TensorLister before(state->walk);
    RecordReader reader(found->second, RecordReader::Source::AnotherRank);
    try {
      state->walk(reader);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::InvalidUsage) throw;
      refuse_to_lack(call, "Its own State has other parts there.");
    }
    // The program may read the tensors that this has made, before their values come.
    for (const at::Tensor& each : reader.listed()) {
      if (!before.seen.contains(each.unsafeGetTensorImpl())) each.zero_();
    }
  }
  add(state, call, /*is_held=*/false);
}

void TrainedStates::agree_on_present(const View& state) {
  const TensorLister present(state->walk);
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
  std::map<Call, std::map<std::int64_t, at::Tensor>> living;
  std::vector<std::int64_t> own;
  for (const auto& [call, each] : earlier) {
    auto& tensors = living[call];
    for (std::int64_t place = 0; place < std::ssize(each.tensors); ++place) {
      if (auto strong = each.tensors[place].lock()) tensors.emplace(place, std::move(strong));
    }
    own.insert(own.end(), {call.first, call.second, each.is_held ? 1 : 0, std::ssize(tensors)});
    for (const auto& [place, ignored] : tensors) own.push_back(place);
  }

  const c10::InferenceMode trainable(false);
  std::vector<at::Tensor> common;
  for (const auto& [call, owners] : gather_owners(own)) {
    const auto found = earlier.find(call);
    const bool is_lacking = found != earlier.end() && !found->second.is_held;
    if (owners.holding.empty()) {
      if (is_lacking) refuse_to_lack(call, "No other rank has it, so resume from a checkpoint.");
      continue;
    }
    const bool is_common = std::ssize(owners.living) == size();
    for (const auto& [place, tensor] : living[call]) {
      if (is_common && owners.all_have(place)) common.push_back(tensor);
    }
    if (owners.lacking.empty()) continue;
    send_tensors(owners, living[call]);

    const View whole = found == earlier.end() ? nullptr : found->second.state.lock();
    if (!whole || whole->handlers.empty()) continue;
    if (is_common && owners.holding.front() == 0) {
      for (const auto& handler : whole->handlers) handler->sync();
    } else if (is_lacking) {
      refuse_to_lack(call, kNeedsAllRanks);
    }
  }
  return common;
}

void TrainedStates::note_resumed(const View& state, Call call) {
  note_finished(state, call);  // In case an exception leaves the call.
  for (auto& [ignored, each] : states_) each.is_held = true;
  if (!first_call_) first_call_ = call;
  is_behind_ = false;
}

void TrainedStates::note_finished(const View& state, Call call) {
  for (const auto& [earlier, each] : states_) {
    if (each.state.lock() == state) forget_record(earlier);
  }
  forget_record(call);
  add(state, call, /*is_held=*/true);
  RecordWriter writer;
  state->walk(writer);
  record_bytes_ += (records_[call] = writer.record()).size();
  for (auto next = records_.begin(); next != records_.end() && record_bytes_ > kMostRecordBytes;) {
    const Call oldest = (next++)->first;
    if (!states_.contains(oldest)) forget_record(oldest);
  }
}

}  // namespace halay::detail
