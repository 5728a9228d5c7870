#include "runtime/backends/eager/eager.h"

#include <cstring>

namespace halay {
namespace {

// The most bytes of one op that the tree passes on. Between two ranks that is no more than the op
// has to move anyway, and the limit is where the further copies cost as much as a message. In a
// larger job all bytes go through the root, and should fit into one frame of the Mailbox.
std::size_t most_eager_bytes(const Tree& job) {
  if (job.size() == 2 && job.host_count() == 2) return std::size_t{64} << 10;
  return job.host_count() == 1 ? 1024 : 3584;
}

bool may_be_eager(const Operation& operation) {
  const Signature& s = operation.signature;
  return operation.members->size() > 1 && traits_of(s.collective).has_tensors() &&
         s.device == DeviceKind::Cpu && s.op != Adasum && s.group.empty() &&
         operation.block_counts.empty() &&
         (operation.first.input != nullptr || operation.parts.empty());
}

}  // namespace

void send_eagerly(Operation& operation, const Tree& job) {
  if (!may_be_eager(operation)) return;
  const Group& members = *operation.members;
  const CollectiveRules& rules = rules_of(operation.signature.collective);
  const bool scatters = Batch::scatters(rules.kind(members));
  const auto for_each_payload = [&](const auto& visit) {
    if (!scatters) visit(Payload::kToAll, rules.outgoing(operation, members.own));
    for (int member = 0; scatters && member < members.size(); ++member) {
      if (member != members.own) visit(members.ranks[member], rules.outgoing(operation, member));
    }
  };

  constexpr std::size_t kHeaderBytes = 6;
  std::size_t bytes = 0;
  for_each_payload([&](int, std::span<const std::byte> input) {
    if (!input.empty()) bytes += input.size() + (job.size() > 2 ? kHeaderBytes : 0);
  });
  const Traits& traits = traits_of(operation.signature.collective);
  const bool has_one_source =
      traits.rooted && !traits.reduces && operation.signature.collective != Collective::Gather;
  if (bytes * (has_one_source ? 1 : members.size() - 1) > most_eager_bytes(job)) return;

  operation.cargo.eager_ranks = 1;
  for_each_payload([&](int target, std::span<const std::byte> input) {
    if (input.empty()) return;
    operation.cargo.payloads.push_back(
        {members.ranks[members.own], target,
         std::string(reinterpret_cast<const char*>(input.data()), input.size())});
  });
}

EagerFinisher::EagerFinisher(const Group& members, const Tree& tree, Reducer reducer)
    : members_(members), tree_(tree), reducer_(reducer), sum_(tree), received_(members.size()) {}

void EagerFinisher::finish(const Batch& batch, const Cargo& cargo, bool in_two_levels) {
  const int own = members_.own;
  std::ranges::fill(received_, std::string_view());
  for (const Payload& payload : cargo.payloads) {
    if (payload.target == Payload::kToAll || payload.target == members_.ranks[own])
      received_.at(members_.position_of(payload.source)) = payload.bytes;
  }

  if (batch.reduces()) {
    for (const Piece& piece : batch.lanes[batch.scatters() ? own : 0].pieces) {
      if (in_two_levels) {
        reduce_in_two_levels(batch.reduction, piece);
      } else {
        reduce(batch.reduction, piece);
      }
    }
  } else if (batch.scatters()) {
    for (int source = 0; source < members_.size(); ++source)
      copy_from(source, source == own ? batch.lanes[own] : batch.incoming[source]);
  } else {
    for (const Lane& lane : batch.lanes) copy_from(lane.source, lane);
  }
}

const std::byte* EagerFinisher::input_of(int source, const Piece& piece) const {
  if (source == members_.own) return piece.input;
  if (piece.offset + piece.bytes > received_[source].size())
    throw Error(ErrorCode::Aborted, "a control message lacks the data of its op");
  return reinterpret_cast<const std::byte*>(received_[source].data()) + piece.offset;
}

void EagerFinisher::copy_from(int source, const Lane& lane) const {
  for (const Piece& piece : lane.pieces) {
    const std::byte* input = input_of(source, piece);
    if (input != piece.output) std::memcpy(piece.output, input, piece.bytes);
  }
}

void EagerFinisher::reduce(const Reduction& reduction, const Piece& piece) {
  sources_.clear();
  for (int source = 0; source < members_.size(); ++source)
    sources_.push_back(input_of(source, piece));
  reducer_(reduction, {.sources = sources_.data(),
                       .source_count = members_.size(),
                       .output = piece.output,
                       .bytes = piece.bytes});
}

void EagerFinisher::reduce_in_two_levels(const Reduction& reduction, const Piece& piece) {
  const int hosts = tree_.host_count();
  host_sums_.resize(hosts * piece.bytes);
  for (int host = 0; host < hosts; ++host) {
    sources_.clear();
    for (const int source : tree_.ranks_of(host)) sources_.push_back(input_of(source, piece));
    reducer_(sum_.within(host, reduction), {.sources = sources_.data(),
                                            .source_count = static_cast<int>(sources_.size()),
                                            .output = &host_sums_[host * piece.bytes],
                                            .bytes = piece.bytes});
  }
  sources_.clear();
  for (int host = 0; host < hosts; ++host) sources_.push_back(&host_sums_[host * piece.bytes]);
  reducer_(sum_.between_hosts(reduction), {.sources = sources_.data(),
                                           .source_count = hosts,
                                           .weights = sum_.weights(reduction),
                                           .output = piece.output,
                                           .bytes = piece.bytes});
}

}  // namespace halay
