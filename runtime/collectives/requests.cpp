#include "runtime/collectives/requests.h"

#include <numeric>

#include "runtime/core/key.h"
#include "support/text.h"

namespace halay {
namespace {

[[noreturn, gnu::noinline]] void refuse(const Request& request, const std::string& reason) {
  const Signature& s = request.signature;
  throw Error(ErrorCode::InvalidArgument,
              format_op(s.collective, key_of(s.process_set, request.name)) + ": " + reason);
}

void check_parts(const Request& request) {
  const Signature& s = request.signature;
  if (s.collective != Collective::Allreduce || s.device != DeviceKind::Cpu || !s.group.empty()) {
    refuse(request, "only an allreduce of one tensor on the CPU can have parts");
  }
  if (s.op == Adasum) refuse(request, "Adasum needs whole tensors, and so takes no parts");
  std::size_t left = tensor_of(s, 0).bytes();
  for (const Part& part : request.parts) {
    const std::size_t bytes = TensorView{s.dtype, part.shape}.bytes();
    if (bytes > left) refuse(request, "its parts have more elements than its shape");
    if (bytes > 0 && (part.input == nullptr || part.output == nullptr)) {
      refuse(request, "the input or output of " + quote(part.name) + " is missing");
    }
    left -= bytes;
  }
  if (left > 0) refuse(request, "its parts have fewer elements than its shape");
}

// `buffers` is a Request or GroupBuffers.
void check_tensor(const Request& request, const Group& team, const TensorView& tensor,
                  const auto& buffers) {
  const Signature& s = request.signature;
  const Traits& traits = traits_of(s.collective);
  const bool empty = tensor.bytes() == 0;
  const bool gives = !traits.rooted || s.root == team.ranks[team.own];
  if (traits.uneven && !gives && tensor.shape[0] > 0)
    refuse(request, "only the root may have rows");
  const bool gets_none = empty || (s.collective == Collective::Reducescatter &&
                                   scattered_rows(tensor.shape[0], team.own, team.size()) == 0);
  const bool has_output =
      traits.uneven ? buffers.allocate != nullptr : gets_none || buffers.output != nullptr;
  if (has_output && (empty || !gives || buffers.input != nullptr)) return;
  refuse(request, "its input or output is missing");
}

// Each rank votes its rows into words of its own, so that all learn everybody's: first a word for
// each tensor and rank, and then, from the ranks of an alltoall that have splits, a row of those.
void vote_rows(const Request& request, const Group& team, std::vector<std::uint64_t>& votes) {
  const Signature& s = request.signature;
  const auto size = static_cast<std::size_t>(team.size());
  votes.resize(tensor_count(s) * size);
  for (std::size_t i = 0; i < tensor_count(s); ++i) {
    votes[i * size + team.own] = tensor_of(s, i).shape.front();
  }
  if (s.collective != Collective::Alltoall || request.splits.empty()) return;
  votes.resize(size + team.own * size);
  votes.insert(votes.end(), request.splits.begin(), request.splits.end());
}

// An alltoall's rows from `source` to each rank, from its votes.
std::vector<std::uint64_t> splits_of(const Operation& operation, int source) {
  const auto size = static_cast<std::size_t>(operation.team->size());
  const std::span<const std::uint64_t> votes = operation.votes;
  const std::size_t first = size + source * size;
  if (first < votes.size()) {
    const auto splits = votes.subspan(first, size);
    if (std::ranges::max(splits) > 0) return {splits.begin(), splits.end()};
  }
  std::vector<std::uint64_t> even(size, votes[source] / size);
  return even;
}

// Replaces an alltoall's votes by its Transfers.
void work_out_transfers(Operation& operation) {
  const Group& team = *operation.team;
  std::vector<std::uint64_t> words;
  words.reserve(2 * team.size() + 1);
  std::uint64_t most = 0;
  for (int source = 0; source < team.size(); ++source) {
    const std::vector<std::uint64_t> splits = splits_of(operation, source);
    words.push_back(splits[team.own]);
    most = std::max(most, std::ranges::max(splits));
  }
  std::ranges::copy(splits_of(operation, team.own), std::back_inserter(words));
  words.push_back(most);
  operation.votes = std::move(words);
}

std::span<const std::uint64_t> rows_of(const Operation& operation, std::size_t index) {
  const auto size = static_cast<std::size_t>(operation.team->size());
  return std::span(operation.votes).subspan(index * size, size);
}

std::string problem_of_absence(const Operation& operation) {
  const Signature& s = operation.signature;
  const Traits& traits = traits_of(s.collective);
  if (traits.rooted && std::ranges::binary_search(operation.absent, s.root)) {
    return concat("its root, rank ", s.root, ", is in join() and has no values to give");
  }
  const bool scales_identity = s.op == Min || s.op == Max || s.op == Product;
  if (traits.reduces && scales_identity && s.prescale != 1) {
    return concat(name_of(s.op), " cannot have a prescale while a rank is in join(), as ",
                  format_ranks(operation.absent), " is; scale the tensor itself");
  }
  if (s.collective != Collective::Alltoall) return {};
  for (int source = 0; source < operation.team->size(); ++source) {
    const std::vector<std::uint64_t> splits = splits_of(operation, source);
    for (const int rank : operation.absent) {
      if (splits[operation.team->position_of(rank)] == 0) continue;
      return concat("rank ", operation.team->ranks[source], " has rows for rank ", rank,
                    ", which is in join() and would lose them");
    }
  }
  return {};
}

}  // namespace

void check_splits(const Request& request, int size) {
  const std::int64_t rows = request.signature.shape.front();
  const std::vector<std::int64_t>& splits = request.splits;
  if (splits.empty()) {
    if (rows % size == 0) return;
    refuse(request, concat(rows, " rows do not divide among ", size, " ranks; give splits"));
  }
  if (std::ssize(splits) != size) {
    refuse(request, concat("there are ", splits.size(), " splits for ", size, " ranks"));
  }
  std::int64_t sum = 0;
  for (const std::int64_t split : splits) {
    if (split < 0) refuse(request, concat("the split ", split, " is negative"));
    if (__builtin_add_overflow(sum, split, &sum)) sum = INT64_MAX;
  }
  if (sum == rows) return;
  refuse(request, concat("the splits add up to ", sum, ", but the tensor has ", rows, " rows"));
}

[[gnu::flatten]] void check_buffers(const Request& request, const Group& team) {
  const Signature& s = request.signature;
  if (!request.parts.empty() && request.input == nullptr) return check_parts(request);
  if (!traits_of(s.collective).has_tensors()) return;
  if (request.group.size() != s.group.size()) {
    refuse(request, "its group has another number of buffers than of tensors");
  }
  check_tensor(request, team, tensor_of(s, 0), request);
  for (std::size_t i = 1; i < tensor_count(s); ++i) {
    check_tensor(request, team, tensor_of(s, i), request.group[i - 1]);
  }
}

[[gnu::flatten]] void describe(const Request& request, const Group& team, Operation& operation) {
  Signature& signature = operation.signature = request.signature;
  const Traits& traits = traits_of(signature.collective);
  const auto take = [&](std::size_t index, const auto& buffers) {
    Item& item = operation.item(index);
    item.input = static_cast<const std::byte*>(buffers.input);
    item.output = static_cast<std::byte*>(buffers.output);
    item.bytes = traits.has_tensors() ? tensor_of(signature, index).bytes() : 0;
    if (traits.uneven) item.allocate = buffers.allocate;
  };
  operation.group.resize(signature.group.size());
  take(0, request);
  for (std::size_t i = 1; i < tensor_count(signature); ++i) take(i, request.group[i - 1]);

  operation.votes.clear();
  if (traits.uneven) vote_rows(request, team, operation.votes);
  if (!traits.has_tensors()) {
    signature.shape.assign(1, std::ssize(request.votes));
    operation.votes = request.votes;
  }
  make_canonical(signature);
  operation.team = &team;
  operation.absent.clear();
  operation.error.reset();
  operation.speculative.store(request.speculative, std::memory_order_relaxed);
  operation.spoiled.store(false, std::memory_order_relaxed);
  operation.awaited.store(false, std::memory_order_relaxed);
  operation.running = false;
  operation.early = request.speculative;
  operation.owner = request.owner;
  if (!operation.parts.empty() || !request.parts.empty()) operation.parts = request.parts;
  operation.stream = request.stream;
  operation.ready.clear();
  operation.done.reset();
}

std::optional<Error> object_to_absence(const Operation& operation) {
  const std::string problem = problem_of_absence(operation);
  if (problem.empty()) return std::nullopt;
  return Error(ErrorCode::InvalidUsage,
               format_op(operation.signature.collective, operation.key) + ": " + problem);
}

void settle_rows(Operation& operation) {
  const Signature& s = operation.signature;
  const bool alltoall = s.collective == Collective::Alltoall;
  if (alltoall) work_out_transfers(operation);
  for (std::size_t i = 0; i < tensor_count(s); ++i) {
    const std::span<const std::uint64_t> rows = rows_of(operation, i);
    const std::size_t row_bytes = tensor_of(s, i).row_bytes();
    const std::size_t bytes = std::reduce(rows.begin(), rows.end()) * row_bytes;
    Item& item = operation.item(i);
    item.bytes = alltoall ? Transfers{operation.votes}.most() * rows.size() * row_bytes : bytes;
    item.output = static_cast<std::byte*>(item.allocate(bytes));
    if (item.output != nullptr || bytes == 0) continue;
    throw Error(ErrorCode::Aborted, concat(format_op(s.collective, operation.key),
                                           " got no memory for ", bytes, " bytes"));
  }
}

void fill_agreed(Operation& operation, std::size_t index, Agreed& agreed) {
  const Signature& s = operation.signature;
  const Item& item = operation.item(index);
  agreed.signature = &s;
  agreed.team = operation.team;
  agreed.tensor = tensor_of(s, index);
  agreed.input = item.input;
  agreed.output = item.output;
  agreed.bytes = item.bytes;
  if (item.input == nullptr) agreed.parts = operation.parts;
  if (!traits_of(s.collective).uneven) return;
  agreed.rows = s.collective == Collective::Alltoall ? operation.votes : rows_of(operation, index);
}

std::span<const std::uint64_t> tally_of(const Operation& operation) {
  if (operation.signature.collective != Collective::Alltoall) return operation.votes;
  return Transfers{operation.votes}.received();
}

}  // namespace halay
