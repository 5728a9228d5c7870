#include "runtime/engine/tracer.h"

#include <system_error>

#include "runtime/common/key.h"
#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/common/traits.h"

namespace halay {
namespace {

timeline::Args describe(const Signature& signature, const TensorView& tensor, std::size_t bytes) {
  timeline::Args args;
  args.add("collective", name_of(signature.collective));
  if (signature.process_set != 0) args.add("process_set", std::int64_t{signature.process_set});
  if (!traits_of(signature.collective).has_tensors()) return args;
  args.add("dtype", name_of(tensor.dtype));
  args.add("shape", format_shape(tensor.shape));
  args.add("bytes", static_cast<std::int64_t>(bytes));
  return args;
}

// The ranks of a host share its clock. Hosts count from the moment they left a common barrier.
Clock::time_point common_origin(const mpi::Communicator& world, const Tree& tree) {
  world.barrier();
  const auto times = world.allgather(std::to_string(Clock::now().time_since_epoch().count()));
  const int leader = tree.ranks_of(tree.host_of(world.rank())).front();
  return Clock::time_point(Clock::duration(std::stoll(times[leader])));
}

}  // namespace

std::unique_ptr<Tracer> Tracer::open(const mpi::Communicator& world, const Membership& membership) {
  const Settings& settings = membership.settings;
  if (settings.timeline.empty()) return nullptr;
  const std::string failure = concat("cannot write the timeline ", quote(settings.timeline), ": ");
  std::unique_ptr<timeline::TraceFile> file;
  std::string problem;
  try {
    if (world.rank() == 0) {
      file = std::make_unique<timeline::TraceFile>(
          settings.timeline, [failure, level = settings.log_level](const std::string& reason) {
            log(level, LogLevel::Warning, failure + reason + ". The job goes on without it.");
          });
    }
  } catch (const std::system_error& error) {
    problem = failure + error.what();
  }
  problem = first_problem(world, problem);
  if (!problem.empty()) throw Error(ErrorCode::InvalidSetting, problem);
  return std::make_unique<Tracer>(membership, common_origin(world, membership.tree),
                                  std::move(file));
}

Tracer::Tracer(const Membership& membership, Clock::time_point origin,
               std::unique_ptr<timeline::TraceFile> file)
    : membership_(membership),
      recorder_(membership.place.rank, membership.host_name, origin,
                membership.settings.timeline_max_bytes / membership.place.size),
      file_(std::move(file)) {}

void Tracer::record(const Operation& operation, const Error* error) {
  const Signature& signature = operation.signature;
  timeline::Args args = describe(signature, tensor_of(signature, 0), operation.first.bytes);
  if (error != nullptr) args.add("error", error->reason());
  const Clock::time_point now = Clock::now();
  recorder_.span("tensor", {name_in(operation.key), operation.submitted, now}, args,
                 {{traits_of(signature.collective).negotiation, operation.submitted,
                   operation.running ? operation.decided : now}});
}

void Tracer::record(const Batch& batch, std::string_view backend, std::span<const Share> shares) {
  const Clock::time_point end = batch.done ? batch.ended : Clock::now();
  const auto id = static_cast<std::int64_t>(batch.id);
  std::int64_t count = 0, bytes = 0;
  for (const Share& share : shares) {
    count += std::max<std::int64_t>(std::ssize(share.operation->parts), 1);
    bytes += static_cast<std::int64_t>(share.operation->item(share.index).bytes);
  }
  for (const Share& share : shares) {
    Operation& op = *share.operation;
    const Traits& traits = traits_of(op.signature.collective);
    const std::string activity = std::string(backend) += traits.activity;
    const auto record_tensor = [&](std::string_view name, TensorView tensor, std::size_t size) {
      recorder_.span(
          "tensor", {name, op.submitted, end},
          describe(op.signature, tensor, size).add("batch", id).add("tensors_in_batch", count),
          {{traits.negotiation, op.submitted, op.decided},
           {"FUSION_QUEUE", op.decided, batch.started},
           {activity, batch.started, end}});
    };
    if (op.parts.empty()) {
      const std::string_view name = name_in(op.key);
      const std::string member =
          share.grouped ? concat(name, '_', share.index + 1, "of", tensor_count(op.signature)) : "";
      record_tensor(share.grouped ? std::string_view(member) : name,
                    tensor_of(op.signature, share.index), op.item(share.index).bytes);
    }
    for (const Part& part : op.parts) {
      const TensorView tensor{op.signature.dtype, part.shape};
      record_tensor(part.name, tensor, tensor.bytes());
    }
  }
  recorder_.span("batch", {"FUSED_BATCH", batch.started, end},
                 timeline::Args().add("batch", id).add("tensors", count).add("bytes", bytes));
}

void Tracer::ship(mpi::Mailbox& mailbox) {
  const std::string lines = recorder_.take();
  if (membership_.place.rank == 0) return receive(lines);
  if (!lines.empty()) mailbox.send(0, mpi::Channel::Timeline, lines);
}

void Tracer::ship_last(mpi::Mailbox& mailbox) {
  if (const std::uint64_t dropped = recorder_.note_dropped(Clock::now())) {
    log(membership_.settings.log_level, LogLevel::Warning,
        concat("the timeline is full, and lacks the last ", dropped, " events of rank ",
               membership_.place.rank, ". HALAY_TIMELINE_MAX_BYTES raises the limit."));
  }
  ship(mailbox);
}

void Tracer::receive(std::string_view lines) {
  if (file_) file_->append(lines);
}

}  // namespace halay
