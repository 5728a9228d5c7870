#include "torch_ops/optimizer/shard/share_table.h"

#include <ATen/ops/empty.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <halay/hooks.h>

#include <cmath>
#include <ranges>
#include <sstream>

#include "support/text.h"
#include "torch_ops/ops/core/objects.h"
#include "torch_ops/optimizer/shard/divider.h"

namespace halay::detail {
namespace {

// What a rank finds in a parameter's state.
constexpr std::uint64_t kNone = 1;
constexpr std::uint64_t kWhole = 2;
constexpr std::uint64_t kShare = 4;
constexpr std::uint64_t kInherited = 8;  // A share from an earlier job or wrapper, which suits.
constexpr std::uint64_t kForeign = 16;   // One that does not.
constexpr std::uint64_t kForms = 31;
constexpr std::uint64_t kWanted = 32;
constexpr std::uint64_t kUndivided = 64;

[[noreturn]] void refuse_sharding(ErrorCode code, const Parameter& parameter,
                                  std::string_view reason) {
  throw Error(code, concat("the sharded optimizer's parameter ", quote(parameter.name), reason));
}

[[noreturn]] void refuse_state(const Parameter& parameter) {
  refuse_sharding(ErrorCode::Mismatch, parameter,
                  concat(" has a state that only some ranks have loaded or cleared.", kNewLine,
                         "Do that on all ranks, or call broadcast_optimizer_state() afterwards."));
}

int own_member(const OptimizerContext& context) {
  return static_cast<int>(std::ranges::find(context.members, context.rank()) -
                          context.members.begin());
}

std::vector<const at::Tensor*> tensors_of(std::span<const Parameter> parameters) {
  std::vector<const at::Tensor*> tensors;
  for (const Parameter& parameter : parameters) tensors.push_back(parameter.tensor);
  return tensors;
}

}  // namespace

std::vector<OptimizerState::Entry> ShareTable::read(std::span<const Parameter> parameters) const {
  return state_.read(tensors_of(parameters));
}

// Parameters may have been added, removed, moved or resized.
void ShareTable::follow(std::span<const Parameter> parameters) {
  if (!std::ranges::equal(watchers_, parameters, {}, {}, &Parameter::watcher)) {
    std::unordered_map<const void*, std::shared_ptr<StateShare>> known;
    for (std::size_t i = 0; i < shares_.size(); ++i) known[watchers_[i].get()] = shares_[i];
    watchers_.clear();
    shares_.clear();
    for (const Parameter& parameter : parameters) {
      watchers_.push_back(parameter.watcher);
      shares_.push_back(known[parameter.watcher.get()]);
    }
    has_changed_ = true;
  }
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    if (!shares_[i] ||
        at::IntArrayRef(shares_[i]->division().sizes) == parameters[i].value().sizes())
      continue;
    shares_[i].reset();
    has_changed_ = true;
  }
}

std::uint64_t ShareTable::form_of(const Entry& entry, std::size_t position,
                                  const at::Tensor& value) const {
  if (!entry.share) return entry.fields.empty() ? kNone : kWhole;
  if (entry.share == shares_[position]) return kShare;
  const Division& division = entry.share->division();
  const bool suits = std::ssize(division.counts) == context_.ranks &&
                     division.own == own_member(context_) &&
                     at::IntArrayRef(division.sizes) == value.sizes();
  return suits ? kInherited : kForeign;
}

// Without sharding, the replicas would part. Here each share would follow its owner's options.
void ShareTable::refuse_options(const std::string& own) const {
  const std::vector<std::string> all = synchronize(allgather_text(
      context_.runtime, own, {context_.op_name("optimizer.shares.options"), context_.set()}));
  std::vector<Opinion> options;
  options.reserve(all.size());
  for (std::size_t i = 0; i < all.size(); ++i) options.push_back({all[i], {context_.members[i]}});
  throw Error(ErrorCode::Mismatch,
              concat("in a sharded optimizer, ", describe_disagreement("the options", options), '.',
                     kNewLine,
                     "A scheduler must see the same values on all ranks, such as an averaged loss, "
                     "and take the same steps, also around join(). Load the state of a scheduler "
                     "or a GradScaler on all ranks."));
}

// Each rank is about to keep only its share, which would hide a difference. Ranks may have rounded
// differently, so only the step and the size of the values count.
void ShareTable::compare_whole_states(std::span<const Parameter> parameters,
                                      std::span<const Entry> entries) const {
  const auto is_whole = [](const Entry& entry) { return !entry.share && !entry.fields.empty(); };
  if (std::ranges::none_of(entries, is_whole)) return;
  MaxVote vote;
  for (const Entry& entry : entries | std::views::filter(is_whole)) {
    double step = 0, size = 0;
    for (const auto& [name, tensor] : entry.fields) {
      const at::Tensor sizes = tensor.to_dense().abs();
      const at::ScalarType wide = c10::promoteTypes(sizes.scalar_type(), at::kFloat);
      (name == "step" ? step : size) += sizes.sum(wide).item<double>();
    }
    vote.add_hash(std::bit_cast<std::uint64_t>(step));
    // Their bits are in the order of the numbers.
    const auto bits = std::bit_cast<std::int64_t>(std::isfinite(size) ? size : 0.0);
    vote.add(bits);
    vote.add(~bits);
  }
  vote.run(context_.runtime, context_.op_name("optimizer.shares.states"), context_.set());
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (!is_whole(entries[i])) continue;
    const bool same_step = vote.take_agreement();
    const auto most = std::bit_cast<double>(vote.take());
    const auto least = std::bit_cast<double>(~vote.take());
    const double tolerance = parameters[i].value().itemsize() > 2 ? 1e-3 : 1e-1;
    if (!same_step || most - least > tolerance * most) refuse_state(parameters[i]);
  }
}

bool ShareTable::prepare(std::span<const Parameter> parameters, const std::vector<bool>& wants) {
  const c10::InferenceMode state_stays_trainable(false);
  const at::NoGradGuard no_grad;
  follow(parameters);
  const std::vector<Entry> entries = read(parameters);
  const std::string options = state_.options();
  Vote vote;
  vote.add(has_changed_ ? 1 : 0);
  vote.add(context_.options.check_replicas ? 0 : 1);
  vote.add_hash(hash_of(options));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    vote.add(form_of(entries[i], i, parameters[i].value()) | (wants[i] ? kWanted : 0) |
             (shares_[i] ? 0 : kUndivided));
  }
  vote.run(context_.runtime, context_.op_name("optimizer.shares.vote"), context_.set());

  const Uninterruptible uninterruptible;
  has_changed_ = vote.take() != 0;
  const bool checks_replicas = vote.take() == 0, options_agree = vote.take_agreement();
  if (!vote.absent().empty()) {
    // A rank in join() updates nothing, so the others take over its share.
    make_whole(state_, tensors_of(parameters));
    return false;
  }
  if (checks_replicas && !options_agree) refuse_options(options);
  std::vector<std::uint64_t> found(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    found[i] = vote.take();
    if (!std::has_single_bit(found[i] & kForms)) refuse_state(parameters[i]);
    const auto& share = entries[i].share;
    if (share && at::IntArrayRef(share->division().sizes) != parameters[i].value().sizes()) {
      refuse_sharding(ErrorCode::InvalidUsage, parameters[i],
                      concat(" has the state of another shape.", kNewLine,
                             "Delete that state, or edit a checkpoint and load it."));
    }
  }
  if (checks_replicas) compare_whole_states(parameters, entries);

  if (!window_) window_ = std::make_shared<StateWindow>(context_);
  updated_.assign(parameters.size(), false);
  may_gain_state_ = false;
  std::vector<std::size_t> undivided;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    updated_[i] = (found[i] & kWanted) != 0;
    may_gain_state_ |= updated_[i] && (found[i] & kNone) != 0;
    if ((found[i] & kInherited) != 0) {
      set_share(i, entries[i].share->division());
      state_.write(parameters[i].value(), {entries[i].fields, shares_[i]});
    } else if ((found[i] & kUndivided) != 0 && (updated_[i] || (found[i] & kNone) == 0)) {
      undivided.push_back(i);
    }
  }
  if (!undivided.empty()) divide(parameters, std::move(undivided));

  bool has_new_state = false;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    has_new_state |= (found[i] & (kNone | kShare)) == 0;
    const auto& [fields, share] = entries[i];
    if ((found[i] & (kWhole | kForeign)) == 0 && !(share && share->needs_cut(fields))) continue;
    const at::Tensor& value = parameters[i].value();
    const bool is_foreign = (found[i] & kForeign) != 0;
    const StateFields whole = is_foreign ? share->whole(fields, value.device()) : fields;
    state_.write(value, {shares_[i]->cut(whole, value.device()), shares_[i]});
  }
  if (has_new_state) {
    // No gather may follow, and no rank may ask for a share before all have shown theirs.
    show(parameters);
    context_.runtime.run(
        {.name = context_.op_name("optimizer.shares.shown"),
         .signature = {.collective = Collective::Barrier, .process_set = context_.set_id}});
  }
  return true;
}

void ShareTable::set_share(std::size_t position, Division division) {
  has_changed_ |= shares_[position] != nullptr;
  shares_[position] = std::make_shared<StateShare>(std::move(division), window_, ++last_number_);
}

void ShareTable::divide(std::span<const Parameter> parameters, std::vector<std::size_t> positions) {
  std::vector<bool> is_divided(shares_.size());
  for (std::size_t i = 0; i < shares_.size(); ++i) is_divided[i] = shares_[i] != nullptr;
  for (const std::size_t i : positions) is_divided[i] = true;
  const std::vector<bool> overlaps = find_overlaps(parameters, is_divided);
  Vote vote;
  for (const Parameter& parameter : parameters) {
    const at::Tensor& value = parameter.value();
    const bool is_ordinary = has_memory(value) && data_type_of(value.scalar_type()) &&
                             (value.is_cpu() || value.is_cuda());
    vote.add_hash(mix(shape_hash(value), value.scalar_type()));
    vote.add_hash(strides_hash(value));
    vote.add(is_ordinary ? 0 : 1);
    vote.add(overlaps[&parameter - parameters.data()] ? 1 : 0);
  }
  vote.run(context_.runtime, context_.op_name("optimizer.shares.division"), context_.set());

  std::vector<at::DimVector> strides(parameters.size());
  std::size_t total = 0;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const at::Tensor& value = parameters[i].value();
    const bool same_shape = vote.take_agreement(), same_strides = vote.take_agreement();
    const bool is_ordinary = vote.take() == 0, stands_alone = vote.take() == 0;
    if (!is_divided[i]) continue;
    if (!same_shape) {
      refuse_sharding(ErrorCode::Mismatch, parameters[i],
                      concat(" differs between ranks in its shape, dtype or device. On rank ",
                             context_.rank(), " it has the shape ", value.sizes()));
    }
    if (!is_ordinary) {
      refuse_sharding(ErrorCode::InvalidArgument, parameters[i],
                      " must be a dense tensor with memory of its own, on cpu or cuda");
    }
    if (!stands_alone) {
      refuse_sharding(ErrorCode::InvalidArgument, parameters[i],
                      " shares its memory with another. To tie weights, use the same parameter.");
    }
    const bool in_memory_order = same_strides && strides_hash(value) != 0;
    strides[i] =
        in_memory_order ? at::DimVector(value.strides()) : c10::contiguous_strides(value.sizes());
    total += value.nbytes();
  }

  Divider divider(context_.ranks, own_member(context_), total, state_.is_elementwise());
  for (std::size_t i = 0; i < shares_.size(); ++i) {
    if (!shares_[i] || std::ranges::binary_search(positions, i)) continue;
    divider.note(shares_[i]->division(), parameters[i].value().itemsize());
  }
  std::ranges::stable_sort(positions, std::greater(),
                           [&](std::size_t i) { return parameters[i].value().nbytes(); });
  for (const std::size_t i : positions) {
    set_share(i, divider.divide(parameters[i].value(), strides[i]));
  }
}

// Only the ranks that have a part of a parameter know whether its first update has made a state.
void ShareTable::finish(std::span<const Parameter> parameters) {
  if (may_gain_state_) {
    std::vector<Entry> entries = read(parameters);
    Vote vote;
    std::string own;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (!updated_[i] || entries[i].share) continue;
      if (const Division& division = shares_[i]->division(); division.own != division.owner)
        continue;
      for (const auto& [name, tensor] : entries[i].fields)
        own += concat(i, ' ', name, ' ', tensor.dim(), ' ');
    }
    vote.add(own.empty() ? 0 : 1);
    vote.run(context_.runtime, context_.op_name("optimizer.shares.new"), context_.set());
    if (vote.take() != 0) mark_new_states(parameters, std::move(entries), own);
  }
  show(parameters);
}

// `own` has the position, the name and the dimensions of each new field that this rank owns.
void ShareTable::mark_new_states(std::span<const Parameter> parameters, std::vector<Entry> entries,
                                 const std::string& own) {
  const c10::InferenceMode state_stays_trainable(false);
  for (const std::string& text : synchronize(allgather_text(
           context_.runtime, own, {context_.op_name("optimizer.shares.fields"), context_.set()}))) {
    std::istringstream words(text);
    std::string name;
    for (std::size_t i = 0, dimensions = 0; words >> i >> name >> dimensions;) {
      entries[i].share = shares_[i];
      if (dimensions > 0 && !shares_[i]->division().is_mine())
        entries[i].fields.emplace_back(name, at::empty({0}, parameters[i].value().options()));
    }
  }
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (updated_[i] && entries[i].share) state_.write(parameters[i].value(), std::move(entries[i]));
  }
}

void ShareTable::show(std::span<const Parameter> parameters) {
  StateWindow::Shown shown;
  for (Entry& entry : read(parameters)) {
    if (entry.share) shown.emplace(entry.share->number(), std::move(entry.fields));
  }
  window_->show(std::move(shown));
}

}  // namespace halay::detail
