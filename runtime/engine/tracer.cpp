#include "runtime/engine/tracer.h"

#include <array>
#include <system_error>

#include "runtime/common/log.h"
#include "runtime/common/text.h"

namespace halay {
namespace {

std::string_view negotiation_of(const Operation& operation) {
  constexpr std::array<std::string_view, 4> kNames{"NEGOTIATE_ALLREDUCE", "NEGOTIATE_BROADCAST",
                                                   "NEGOTIATE_ALLGATHER", "NEGOTIATE_BARRIER"};
  return kNames.at(static_cast<std::size_t>(operation.signature.collective));
}

std::string activity_of(std::string_view backend, const Operation& operation) {
  constexpr std::array<std::string_view, 3> kEndings{"_ALLREDUCE", "_BCAST", "_ALLGATHER"};
  return std::string(backend) +=
         kEndings.at(static_cast<std::size_t>(operation.signature.collective));
}

timeline::Args describe(const Signature& signature, std::span<const std::int64_t> shape,
                        std::size_t bytes) {
  timeline::Args args;
  args.add("collective", name_of(signature.collective));
  if (signature.collective == Collective::Barrier) return args;
  args.add("dtype", name_of(signature.dtype));
  args.add("shape", format_shape(shape));
  args.add("bytes", static_cast<std::int64_t>(bytes));
  return args;
}

timeline::Args describe(const Operation& operation) {
  return describe(operation.signature, operation.signature.shape, operation.bytes);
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
  timeline::Args args = describe(operation);
  if (error != nullptr) args.add("error", error->reason());
  const Clock::time_point now = Clock::now();
  recorder_.span("tensor", {operation.name, operation.submitted, now}, args,
                 {{negotiation_of(operation), operation.submitted,
                   operation.running ? operation.decided : now}});
}

void Tracer::record(const Batch& batch, std::string_view backend,
                    std::span<Operation* const> operations) {
  const Clock::time_point end = batch.done ? batch.ended : Clock::now();
  const auto id = static_cast<std::int64_t>(batch.id);
  std::int64_t count = 0, bytes = 0;
  for (const Operation* operation : operations) {
    count += std::max<std::int64_t>(std::ssize(operation->parts), 1);
    bytes += static_cast<std::int64_t>(operation->bytes);
  }
  for (const Operation* operation : operations) {
    const auto record_tensor = [&](std::string_view name, timeline::Args args) {
      recorder_.span("tensor", {name, operation->submitted, end},
                     args.add("batch", id).add("tensors_in_batch", count),
                     {{negotiation_of(*operation), operation->submitted, operation->decided},
                      {"FUSION_QUEUE", operation->decided, batch.started},
                      {activity_of(backend, *operation), batch.started, end}});
    };
    if (operation->parts.empty()) record_tensor(operation->name, describe(*operation));
    for (const Part& part : operation->parts) {
      const Signature& signature = operation->signature;
      record_tensor(part.name,
                    describe(signature, part.shape, byte_count(signature.dtype, part.shape)));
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
