#include "torch_ops/optimizer/shard/state_share.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <mutex>
#include <sstream>

#include "support/text.h"
#include "torch_ops/ops/core/stream.h"

namespace halay::detail {
namespace {

std::int64_t writes_to(const StateWindow::Shown& shown) {
  std::int64_t writes = 0;
  for (const auto& [number, fields] : shown) {
    for (const auto& [name, tensor] : fields)
      writes += tensor.is_inference() ? 0 : tensor._version();
  }
  return writes;
}

[[noreturn]] void refuse_stepped() {
  throw Error(ErrorCode::InvalidUsage,
              "the optimizer has stepped meanwhile. Save it between two steps, on the thread that "
              "trains.");
}

}  // namespace

struct StateWindow::Table {
  // The question has a share's number, how many updates the asking rank has made, and whether it
  // has written to its state since.
  std::string answer(std::string_view question) {
    std::uint64_t number = 0, asked_updates = 0;
    bool asker_has_written = false;
    std::istringstream(std::string(question)) >> number >> asked_updates >> asker_has_written;
    const auto require_the_same_moment = [&] {
      if (is_hidden || asked_updates != updates || !shown.contains(number)) refuse_stepped();
      if (is_written() == asker_has_written) return;
      throw Error(ErrorCode::InvalidUsage,
                  "only some ranks have edited their state. Call barrier() between saving and "
                  "editing it.");
    };
    // These outlive the lock, since freeing a tensor may take Python's.
    StateFields fields;
    std::vector<c10::IValue> list;
    std::unique_lock lock(mutex);
    require_the_same_moment();
    fields = shown.at(number);
    const std::vector<c10::Stream> written_on = streams;
    lock.unlock();

    const c10::MultiStreamGuard after_the_update(written_on);
    for (const auto& [name, tensor] : fields) {
      list.emplace_back(c10::ivalue::Tuple::create(name, tensor.detach().cpu(), tensor.is_cuda()));
    }
    const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(list));
    lock.lock();
    require_the_same_moment();
    return {bytes.begin(), bytes.end()};
  }

  bool is_written() const { return writes_to(shown) != writes; }

  std::mutex mutex;
  Shown shown;
  std::vector<c10::Stream> streams;
  std::uint64_t updates = 0;
  std::int64_t writes = 0;  // When they were shown.
  bool is_hidden = false;
};

StateWindow::StateWindow(const OptimizerContext& context)
    : ranks_(context.members),
      table_(std::make_shared<Table>()),
      exposed_(context, "optimizer.shares",
               [table = table_](std::string_view question) { return table->answer(question); }) {}

void StateWindow::show(Shown shown) {
  std::vector<c10::Stream> streams;
  for (const auto& [number, fields] : shown) {
    for (const auto& [name, tensor] : fields) {
      if (!tensor.is_cuda() || std::ranges::count(streams, tensor.device(), &c10::Stream::device))
        continue;
      streams.push_back(current_torch_stream(tensor.device()));
    }
  }
  // The old tensors are freed after the lock, since that may take Python's.
  const std::scoped_lock lock(table_->mutex);
  table_->shown.swap(shown);
  table_->streams = std::move(streams);
  table_->writes = writes_to(table_->shown);
  table_->is_hidden = false;
  ++table_->updates;
}

void StateWindow::hide() {
  const std::scoped_lock lock(table_->mutex);
  table_->is_hidden = true;
}

// The other ranks show the tensors of their last step, not any that have taken their place.
void StateWindow::require_shown(std::uint64_t number, const StateFields& fields) const {
  std::unique_lock lock(table_->mutex);
  if (table_->is_hidden) refuse_stepped();
  if (!table_->shown.contains(number)) {
    throw Error(ErrorCode::InvalidUsage,
                "a part of it was not in the optimizer at the last step. Save it after the next.");
  }
  const StateFields shown = table_->shown.at(number);
  lock.unlock();
  const auto is_same = [](const auto& one, const auto& other) {
    return one.first == other.first &&
           (one.second.is_same(other.second) || (one.second.dtype() == other.second.dtype() &&
                                                 one.second.cpu().equal(other.second.cpu())));
  };
  if (std::ranges::is_permutation(fields, shown, is_same)) return;
  throw Error(ErrorCode::InvalidUsage,
              "a part of it has been replaced since the last step. Save it after the next step, or "
              "edit it in place.");
}

std::vector<StateWindow::Fetched> StateWindow::fetch(std::uint64_t number,
                                                     const Division& division) const {
  std::unique_lock lock(table_->mutex);
  const std::string question =
      concat(number, ' ', table_->updates, ' ', table_->is_written() ? 1 : 0);
  lock.unlock();
  std::vector<int> members, others;
  for (int member = 0; member < std::ssize(ranks_); ++member) {
    if (member != division.owner && division.counts[member] == 0) continue;
    members.push_back(member);
    if (member != division.own) others.push_back(ranks_[member]);
  }
  std::vector<std::string> answers;
  if (!others.empty()) answers = exposed_.fetch(others, question);

  std::vector<Fetched> all(ranks_.size());
  auto next = answers.begin();
  for (const int member : members) {
    const std::string answer =
        member == division.own ? table_->answer(question) : std::move(*next++);
    const auto fields = torch::jit::pickle_load({answer.begin(), answer.end()}).toTuple();
    for (const c10::IValue& each : fields->elements()) {
      const auto& field = each.toTupleRef().elements();
      all[member].emplace_back(field[0].toStringRef(), field[1].toTensor(), field[2].toBool());
    }
  }
  return all;
}

bool StateShare::needs_cut(const StateFields& fields) const {
  const Division& parts = division();
  return (parts.is_split() || !parts.is_mine()) &&
         std::ranges::any_of(fields, [&](const auto& each) {
           return each.second.dim() > 0 && each.second.sizes() == at::IntArrayRef(parts.sizes);
         });
}

// What has the parameter's shape is divided. Each rank with a part keeps the rest, such as "step".
StateFields StateShare::cut(const StateFields& whole, at::Device device) const {
  const Division& parts = division();
  if (!parts.is_mine()) {
    StateFields empty;
    for (const auto& [name, tensor] : whole) {
      if (tensor.dim() > 0)
        empty.emplace_back(name, at::empty({0}, at::device(device).dtype(tensor.scalar_type())));
    }
    return empty;
  }
  StateFields own = whole;
  for (auto& [name, tensor] : own) {
    if (tensor.dim() == 0 || tensor.sizes() != at::IntArrayRef(parts.sizes)) continue;
    const at::Tensor ordered = parts.in_order(tensor, tensor.scalar_type());
    tensor = parts.share_of(ordered, parts.own).to(device, tensor.scalar_type(), false, true);
  }
  return own;
}

StateFields StateShare::whole(const StateFields& own, at::Device device) const try {
  const c10::InferenceMode stays_trainable(false);
  const at::NoGradGuard no_grad;
  const Division& parts = division();
  window_->require_shown(number_, own);
  const std::vector<StateWindow::Fetched> all = window_->fetch(number_, parts);
  StateFields fields;
  for (auto [name, tensor, is_on_gpu] : all[parts.owner]) {
    if (parts.is_split() && tensor.sizes() == at::IntArrayRef(parts.counts[parts.owner])) {
      tensor = parts.allocate_whole(tensor.options());
      for (int member = 0; member < std::ssize(all); ++member) {
        if (parts.counts[member] == 0) continue;
        const auto found = std::ranges::find(all[member], name,
                                             [](const auto& each) { return std::get<0>(each); });
        if (found == all[member].end())
          throw Error(ErrorCode::Mismatch, concat("only some ranks have ", quote(name)));
        parts.share_of(tensor, member).copy_(std::get<1>(*found));
      }
    }
    fields.emplace_back(name, is_on_gpu ? tensor.to(device) : tensor);
  }
  return fields;
} catch (const Error& error) {
  throw Error(error.code(),
              concat("the state of a sharded optimizer cannot be put together: ", error.reason()));
}

void make_whole(OptimizerState& state, std::span<const at::Tensor* const> parameters) {
  const std::vector<OptimizerState::Entry> entries = state.read(parameters);
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& parameter = *parameters[i];
    const auto& [fields, share] = entries[i];
    if (share) state.write(parameter, {share->whole(fields, parameter.device()), {}});
  }
}

}  // namespace halay::detail
