// Averages or sums the gradients, in buckets that leave during backward where that pays.
//
// Sending early is only a guess. The vote tells which buckets some rank has sent, and which of
// their slots are stale. The other ranks then follow, and what no bucket has carried is reduced
// late. So ranks may differ in which parameters they use, and in how often they run backward.

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_foreach_copy.h>
#include <c10/util/ScopeExit.h>

#include <deque>

#include "torch_ops/ops/core/stream.h"
#include "torch_ops/optimizer/exchange/bucket.h"
#include "torch_ops/optimizer/exchange/exchange.h"
#include "torch_ops/optimizer/exchange/gradient_values.h"
#include "torch_ops/optimizer/exchange/late_reduction.h"
#include "torch_ops/optimizer/exchange/share_op.h"

namespace halay::detail {
namespace {

class AllreduceExchange final : public Exchange {
 public:
  AllreduceExchange(const OptimizerContext& context, const GradientShares* targets)
      : context_(context),
        targets_(targets != nullptr ? *targets : no_targets_),
        overlap_(context.options.overlap_bytes, cores_for_averaging(context.runtime)) {}
  AllreduceExchange(const AllreduceExchange&) = delete;
  AllreduceExchange& operator=(const AllreduceExchange&) = delete;

  // Another rank may have sent a bucket early. Unless it is cancelled, that op never frees its
  // memory.
  ~AllreduceExchange() override {
    if (!can_send()) return;
    FirstError ignored;  // Cancelling fails in a fork's child, and after the runtime has failed.
    for (Bucket& bucket : buckets_) {
      if (is_sent_early(bucket)) ignored.attempt([&] { bucket.cancel(); });
    }
  }

  std::string_view kind() const override { return "allreduce"; }
  bool sends_early() const override { return true; }

  bool on_pass(const GradientWatcher::Pass& pass) override {
    if (!pass.is_last) return false;
    if (pass.parameter.is_cpu()) {
      overlap_.note_gradient();
      if (!cpus_overlap_) return false;
    }
    // The caller holds a watcher's lock, and the vote takes those while it holds this one, so
    // waiting here could deadlock. A gradient that is skipped is sent after the vote.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || !can_send()) return false;
    const auto found = places_.find(&pass.watcher);
    if (found == places_.end()) return false;
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    found->second.bucket->offer(*found->second.slot, pass.parameter.grad(), pass.revision);
    return true;
  }

  void note_stale(std::span<Parameter> parameters) override {
    const std::scoped_lock lock(mutex_);
    if (std::ranges::none_of(buckets_, &Bucket::is_sent)) return;
    for (Parameter& parameter : parameters) {
      const auto found = places_.find(parameter.watcher.get());
      if (found == places_.end() || !found->second.bucket->is_sent()) continue;
      const std::uint64_t sent = found->second.slot->revision;
      const bool is_stale =
          sent == 0 ? parameter.gradient().defined() : sent != parameter.own.revision;
      if (is_stale) parameter.own.status.add(GradientStatus::kStale);
    }
  }

  void add_to(Vote& vote) override {
    const std::scoped_lock lock(mutex_);
    // A rank that had joined has missed layouts. Its ops from before the join are over.
    const bool after_join = joins_ != context_.runtime.joins();
    if (after_join) drop_buckets();
    vote.add((after_join ? kAfterJoin : 0) | (overlap_.has_idle_cores() ? 0 : kBusy));
    for (const Bucket& bucket : buckets_) vote.add(bucket.is_sent() ? 1 : 0);
  }

  void reduce(const VoteResult& voted, Vote& vote) override {
    const std::scoped_lock lock(mutex_);
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    const std::uint64_t flags = vote.take();
    std::vector<bool> sent(buckets_.size());
    for (auto&& each : sent) each = vote.take() != 0;
    const auto prepare_next_step = c10::make_scope_exit([&] {
      cpus_overlap_ = (flags & kBusy) == 0;
      for (Bucket& bucket : buckets_) {
        bucket.reset();
        if (!is_sent_early(bucket)) bucket.release();
      }
    });

    outdated_ |= voted.restructured || (flags & kAfterJoin) != 0;
    const bool lays_out = !voted.is_refused && wants_new_layout(voted.parameters);
    if (lays_out || voted.is_refused || voted.has_new_absence) {
      // A rank that has joined may have left a bucket behind, which this step's would pair with.
      discard(sent, /*all=*/voted.has_new_absence);
      if (voted.is_refused) return;
      if (lays_out) lay_out(voted.parameters);
      sent.assign(buckets_.size(), false);
    }
    exchange(voted.parameters, sent);
  }

 private:
  static constexpr std::uint64_t kAfterJoin = 1, kBusy = 2;
  // A gradient that no rank has had for so many votes gives up its slot.
  static constexpr int kMaxIdleVotes = 32;
  static constexpr int kMaxLayoutInterval = 1024;

  struct Place {
    Bucket* bucket;
    Bucket::Slot* slot;
  };

  // What the votes have shown of one parameter's gradient.
  struct History {
    at::ScalarType dtype = at::ScalarType::Undefined;  // Defined if it has lately been dense.
    int idle_votes = 0;
  };

  static std::optional<double> cores_for_averaging(const Runtime& runtime) {
    const halay::Place& place = runtime.place();
    return place.local_size == place.size ? std::optional(runtime.cores()) : std::nullopt;
  }

  bool can_send() const { return context_.is_live() && joins_ == context_.runtime.joins(); }

  bool is_sent_early(const Bucket& bucket) const { return bucket.is_on_gpu() || cpus_overlap_; }

  // Where the gradients in use keep changing, layouts come at ever longer intervals.
  bool wants_new_layout(std::span<const Parameter> parameters) {
    if (outdated_) {
      histories_.assign(parameters.size(), {});
      layout_interval_ = 1;
    }
    bool differs = false;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const GradientStatus status = parameters[i].status;
      History& history = histories_[i];
      if (status.is_due() && status.has(GradientStatus::kDense)) {
        history = {status.dtype(), 0};
      } else if (++history.idle_votes > kMaxIdleVotes) {
        history = {};
      }
      differs |= outdated_ || history.dtype != dtypes_[i];
    }
    votes_since_layout_ = std::min(votes_since_layout_ + 1, kMaxLayoutInterval);
    return outdated_ || (differs && votes_since_layout_ >= layout_interval_);
  }

  void drop_buckets() {
    places_.clear();
    buckets_.clear();
  }

  void lay_out(std::span<const Parameter> parameters) {
    drop_buckets();
    dtypes_.clear();
    for (const History& history : histories_) dtypes_.push_back(history.dtype);
    outdated_ = true;
    layout_ = Layout::agree(context_, parameters, dtypes_, overlap_);
    for (std::size_t number = 0; number < layout_.buckets.size(); ++number) {
      const at::ScalarType wire_type = context_.wire_type(dtypes_[layout_.buckets[number].front()]);
      Bucket& bucket =
          buckets_.emplace_back(context_, layout_, number, parameters, wire_type, targets_);
      for (Bucket::Slot& slot : bucket.slots()) places_[slot.watcher.get()] = {&bucket, &slot};
    }
    joins_ = context_.runtime.joins();
    outdated_ = false;
    votes_since_layout_ = 0;
    layout_interval_ = std::min(2 * layout_interval_, kMaxLayoutInterval);
  }

  // For a bucket whose result is not needed. If some rank has cancelled it, it ends in a Mismatch.
  // One that scatters is refused if a rank has joined.
  static void wait_and_discard(Bucket& bucket) {
    try {
      bucket.wait();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::Mismatch && error.code() != ErrorCode::InvalidUsage) throw;
    }
  }

  void discard(const std::vector<bool>& sent, bool all) {
    for (std::size_t i = 0; i < buckets_.size(); ++i) {
      if (all || sent[i]) buckets_[i].cancel();
    }
    for (Bucket& bucket : buckets_) {
      if (bucket.is_sent()) wait_and_discard(bucket);
      bucket.reset();
    }
  }

  // Whether the parameter's slot will hold its result, if the bucket runs.
  bool can_carry(const Parameter& parameter, std::size_t position, bool was_sent) const {
    const GradientStatus status = parameter.status;
    return status.is_due() && status.has(GradientStatus::kDense) &&
           status.dtype() == dtypes_[position] && !(was_sent && status.has(GradientStatus::kStale));
  }

  void exchange(std::span<const Parameter> parameters, const std::vector<bool>& sent) {
    std::vector<std::uint64_t> revisions(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (!parameter.status.is_due()) continue;
      revisions[i] = parameter.watcher->begin_exchange(parameter.value());
      // Backward may have allocated it on another stream than the one that writes the result.
      const at::Tensor& gradient = parameter.gradient();
      if (gradient.is_cuda() && has_memory(gradient)) use_on_current_stream(gradient.storage());
    }

    // On a GPU a bucket runs even if nobody has sent it, so that each step makes the same calls.
    FirstError error;
    std::vector<bool> carried(parameters.size()), runs(buckets_.size());
    for (std::size_t number = 0; number < buckets_.size(); ++number) {
      Bucket& bucket = buckets_[number];
      if (!sent[number] && !bucket.is_on_gpu()) continue;
      for (const Bucket::Slot& slot : bucket.slots()) {
        if (!can_carry(parameters[slot.position], slot.position, sent[number])) continue;
        carried[slot.position] = true;
        runs[number] = true;
      }
      if (bucket.is_sent() || (!runs[number] && !sent[number])) continue;
      error.attempt([&] {
        if (!runs[number]) {
          bucket.cancel();
          return;
        }
        for (Bucket::Slot& slot : bucket.slots()) {
          const std::size_t i = slot.position;
          if (carried[i]) bucket.fill(slot, parameters[i].gradient(), revisions[i]);
        }
        bucket.send(/*early=*/false);
      });
    }

    std::vector<std::size_t> left;
    for (std::size_t i = parameters.size(); i-- > 0;) {
      if (parameters[i].status.is_due() && !carried[i]) left.push_back(i);
    }
    const bool scatters = !targets_.empty();
    LateReduction late(context_, layout_, parameters, error);
    for (std::size_t i = 0; !scatters && i < left.size(); ++i) late.add(left[i]);
    late.send();
    for (std::size_t number = 0; number < buckets_.size(); ++number) {
      Bucket& bucket = buckets_[number];
      if (!bucket.is_sent()) continue;
      error.attempt([&] {
        if (runs[number]) {
          bucket.wait();
          if (!scatters) write_results(bucket, parameters, carried);
        } else {
          wait_and_discard(bucket);
        }
      });
    }
    late.finish();
    if (scatters) error.attempt([&] { scatter_late(parameters, left); });
    error.rethrow();
  }

  // It has to follow the buckets, whose stale slots write to the same targets.
  void scatter_late(std::span<const Parameter> parameters, std::span<const std::size_t> positions) {
    Call call(Collective::ReducescatterBlocks, context_.reduction({}));
    call.name = "optimizer.gradients";
    ShareOps ops(context_, std::move(call));
    for (const std::size_t i : positions) {
      const Parameter& parameter = parameters[i];
      const at::Tensor values = gradient_in_order(parameter.gradient(), targets_[i]->division,
                                                  context_.wire_type(parameter.status.dtype()),
                                                  parameter.value().device());
      ops.op_for(values).add_gradient(parameter.op_name, values, *targets_[i]);
    }
    ops.run();
  }

  // On a GPU, one kernel copies many tensors.
  static void write_results(Bucket& bucket, std::span<const Parameter> parameters,
                            const std::vector<bool>& carried) {
    std::vector<at::Tensor> gradients, results;
    for (const Bucket::Slot& slot : bucket.slots()) {
      if (!carried[slot.position]) continue;
      const Parameter& parameter = parameters[slot.position];
      if (bucket.is_on_gpu() && takes_result_in_place(parameter)) {
        gradients.push_back(parameter.gradient());
        results.push_back(slot.view);
      } else {
        write_result(parameter, slot.view, /*may_keep_values=*/false);
      }
    }
    if (!gradients.empty()) at::_foreach_copy_(gradients, results);
  }

  const OptimizerContext& context_;
  const GradientShares no_targets_;
  const GradientShares& targets_;
  OverlapPolicy overlap_;
  std::atomic<bool> cpus_overlap_ = false;

  // All ranks that vote have the same values of these, apart from what the buckets hold.
  std::mutex mutex_;
  std::vector<History> histories_;
  std::vector<at::ScalarType> dtypes_;  // Those that the layout was made for.
  Layout layout_;
  std::deque<Bucket> buckets_;
  std::unordered_map<const GradientWatcher*, Place> places_;
  bool outdated_ = true;
  std::uint64_t joins_ = 0;  // When the layout was made.
  int votes_since_layout_ = 0;
  int layout_interval_ = 1;  // The least number of votes between two layouts.
};

}  // namespace

std::unique_ptr<Exchange> make_allreduce_exchange(const OptimizerContext& context,
                                                  const GradientShares* targets) {
  return std::make_unique<AllreduceExchange>(context, targets);
}

}  // namespace halay::detail
