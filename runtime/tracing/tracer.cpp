#include "runtime/tracing/tracer.h"

#include <halay/traits.h>

#include <numeric>
#include <set>

#include "runtime/core/key.h"
#include "support/text.h"
#include "timeline/record/stages.h"

namespace halay {
namespace {

constexpr std::size_t kMostBytesOfNames = std::size_t{1} << 20;

// From the signature, since a complete op's group may be cleared at any moment.
std::int64_t bytes_of(const Operation& operation) {
  const Signature& signature = operation.signature;
  const Traits& traits = traits_of(signature.collective);
  std::size_t bytes = operation.first.bytes;
  // A signature has the shape of one block, and each tensor has as many blocks as the first.
  const std::size_t blocks =
      traits.in_blocks && tensor_count(signature) > 1
          ? std::max<std::size_t>(bytes / std::max<std::size_t>(tensor_of(signature, 0).bytes(), 1),
                                  1)
          : 1;
  for (std::size_t i = 1; i < tensor_count(signature); ++i) {
    const TensorView tensor = tensor_of(signature, i);
    bytes += traits.uneven ? tensor.row_bytes() : blocks * tensor.bytes();
  }
  return static_cast<std::int64_t>(bytes);
}

std::int64_t bytes_of(const OpTensor& entry) {
  Operation& operation = *entry.operation;
  if (operation.signature.collective != Collective::AlltoallBlocks)
    return static_cast<std::int64_t>(operation.buffers(entry.index).bytes);
  // Its buffers count the largest block for each member.
  const std::vector<std::int64_t>& sent = operation.counts;
  return static_cast<std::int64_t>(std::reduce(sent.begin(), sent.end()) *
                                   size_of(operation.signature.dtype));
}

std::string name_of(const OpTensor& entry) {
  const std::string_view name = shown_name(entry.operation->key, entry.operation->signature);
  if (!entry.grouped || !entry.operation->signature.origin.place.empty()) return std::string(name);
  return concat(name, '_', entry.index + 1, "of", tensor_count(entry.operation->signature));
}

timeline::Args describe_wait(const timeline::Recorder& recorder, const Operation& operation,
                             Clock::time_point begin, Clock::time_point end) {
  timeline::Args args;
  args.add("tensor", shown_name(operation.key, operation.signature));
  args.add("collective", name_of(operation.signature.collective));
  args.add("bytes", bytes_of(operation));
  if (const auto [rank, time] = operation.latest; rank >= 0) {
    args.add("last_rank", rank);
    args.add("waiting_us",
             std::min<Duration>(Duration(time) - recorder.timestamp(begin), end - begin));
  }
  return args;
}

}  // namespace

void Tracer::admit_traced(Operation& operation) {
  if (!traits_of(operation.signature.collective).paired)
    operation.latest = {rank_, recorder_.timestamp(operation.submitted).count()};
  bytes_.queued += operation.queued_bytes = bytes_of(operation);
}

void Tracer::end_pair(Operation& operation) const {
  const bool sends = operation.signature.collective == Collective::Send;
  const int peer = sends ? operation.signature.root : static_cast<int>(operation.votes.front());
  const Clock::time_point paired = operation.running ? operation.decided : Clock::now();
  operation.latest = {tree_.in_job(peer), recorder_.timestamp(paired).count()};
}

int Tracer::count_hosts(const Group& members) const {
  if (members.size() == tree_.size()) return tree_.host_count();
  std::set<int> hosts;
  for (const int rank : members.ranks) hosts.insert(tree_.host_of(rank));
  return static_cast<int>(hosts.size());
}

void Tracer::start(Batch& batch, std::span<const OpTensor> tensors) {
  if (!is_on()) return;
  batch.recorder = &recorder_;
  batch.id = recorder_.number_batch();
  if (batch.is_eager) {
    // Its data has been on its way since the last rank submitted the op.
    Operation& op = *tensors.front().operation;
    const Duration waited = Duration(op.latest.time) - recorder_.timestamp(op.submitted);
    if (op.latest.rank >= 0)
      op.decided = std::clamp(op.submitted + waited, op.submitted, op.decided);
    batch.started = op.decided;
  }
  for (const OpTensor& entry : tensors) bytes_.moving += bytes_of(entry);
  update_counter();
}

void Tracer::record_counter() {
  recorder_.add_bytes_in_flight(bytes_.queued - counted_.queued, bytes_.moving - counted_.moving);
  counted_ = bytes_;
}

timeline::Args Tracer::describe(const Operation& operation, std::size_t index) const {
  const Signature& signature = operation.signature;
  timeline::Args args;
  args.add("collective", name_of(signature.collective));
  if (signature.process_set != 0) args.add("process_set", signature.process_set);
  if (const auto [rank, time] = operation.latest; rank >= 0) {
    args.add(traits_of(signature.collective).paired ? "peer" : "last_rank", rank);
    args.add("waited_us", Duration(time) - recorder_.timestamp(operation.submitted));
  }
  if (traits_of(signature.collective).paired) args.add("tag", operation.tag);
  if (operation.early && !traits_of(signature.collective).paired) args.add("early", 1);
  if (!traits_of(signature.collective).has_tensors()) return args;
  const TensorView tensor = tensor_of(signature, index);
  return std::move(
      args.add("dtype", name_of(tensor.dtype)).add("shape", format_shape(tensor.shape)));
}

void Tracer::record(const Operation& operation, const Error* error) {
  if (!is_on() || operation.key == kTimelineOp) return;
  timeline::Args args = describe(operation, 0);
  args.add("bytes", bytes_of(operation));
  if (error != nullptr) args.add("error", error->reason());
  const Clock::time_point now = Clock::now();
  const Clock::time_point decided = operation.running ? operation.decided : now;
  const Traits& traits = traits_of(operation.signature.collective);
  const bool has_moved = traits.paired && operation.running && error == nullptr;
  if (has_moved) args.add("moving_us", now - decided);
  recorder_.span(
      "tensor", {shown_name(operation.key, operation.signature), operation.submitted, now},
      std::move(args),
      {{traits.negotiation, operation.submitted, decided},
       {has_moved ? traits.activity.substr(1) : "", decided, has_moved ? now : decided}});
}

void Tracer::finish(const Batch& batch, std::string_view backend,
                    std::span<const OpTensor> tensors) {
  if (batch.recorder == nullptr) return;
  const Clock::time_point end = batch.done ? batch.ended : Clock::now();
  const auto id = static_cast<std::int64_t>(batch.id);
  const Operation& first = *tensors.front().operation;
  const std::string activity = std::string(backend) +=
      traits_of(first.signature.collective).activity;

  timeline::List names, sizes;
  std::int64_t count = 0, bytes = 0;
  const auto list = [&](std::string_view name, std::int64_t size) {
    ++count;
    if (names.bytes() + sizes.bytes() > kMostBytesOfNames) return;
    names.add(name);
    sizes.add(size);
  };
  for (const OpTensor& entry : tensors) {
    const Operation& op = *entry.operation;
    const std::string name = name_of(entry);
    bytes += bytes_of(entry);
    if (op.parts.empty()) list(name, bytes_of(entry));
    for (const Part& part : op.parts) {
      list(part.name,
           static_cast<std::int64_t>(TensorView{op.signature.dtype, part.shape}.bytes()));
    }
    timeline::Args args = describe(op, entry.index);
    args.add("bytes", bytes_of(entry)).add("batch", id);
    recorder_.span("tensor", {name, op.submitted, end}, std::move(args),
                   {{traits_of(op.signature.collective).negotiation, op.submitted, op.decided},
                    {"FUSION_QUEUE", op.decided, batch.started},
                    {activity, batch.started, end}});
  }
  bytes_.moving -= bytes;

  timeline::Args args;
  args.add("batch", id).add("collective", name_of(first.signature.collective));
  args.add("members", first.members->size()).add("bytes", bytes).add("count", count);
  if (const int hosts = count_hosts(*first.members); hosts > 1) args.add("hosts", hosts);
  if (batch.is_eager) args.add("eager", 1);
  args.add("tensors", names).add("sizes", sizes);
  recorder_.span("batch", {"FUSED_BATCH", batch.started, end}, std::move(args),
                 {{activity, batch.started, end}});
}

void record_wait(timeline::Recorder& recorder, const Operation& operation,
                 Clock::time_point begin) {
  if (operation.key == kTimelineOp) return;
  const Clock::time_point end = Clock::now();
  recorder.wait({"BLOCKED", begin, end}, describe_wait(recorder, operation, begin, end));
}

void record_future_wait(timeline::Recorder& recorder, const Operation& operation) {
  const Clock::time_point end = Clock::now();
  const std::optional<Clock::time_point> since = timeline::claim_future_wait(end);
  if (!since) return;
  const Clock::time_point begin = std::max(*since, operation.submitted);
  recorder.wait({"BLOCKED", begin, end},
                describe_wait(recorder, operation, begin, end).add("future", 1));
}

}  // namespace halay
