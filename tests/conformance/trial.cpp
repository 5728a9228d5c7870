#include "tests/conformance/trial.h"

#include <halay/traits.h>

#include <numeric>

#include "tests/support/gpu.h"
#include "tests/support/ranks.h"

namespace halay::test {
namespace {

using Numbers = std::vector<Number>;

std::int64_t row_length(const TensorView& tensor) {
  if (tensor.shape.empty()) return 1;
  return std::reduce(tensor.shape.begin() + 1, tensor.shape.end(), 1L, std::multiplies<>());
}

void append_rows(Numbers& to, const Numbers& from, std::int64_t first, std::int64_t count,
                 std::int64_t length) {
  to.insert(to.end(), from.begin() + first * length, from.begin() + (first + count) * length);
}

// The definition: pairs of neighbours, then pairs of pairs.
Numbers adasum_of(std::vector<Numbers> level) {
  for (; level.size() > 1; level.resize((level.size() + 1) / 2)) {
    for (std::size_t i = 0; i < level.size(); i += 2) {
      Numbers a = level[i];
      const Numbers b = i + 1 < level.size() ? level[i + 1] : Numbers(a.size());
      const auto dot = [](const Numbers& x, const Numbers& y) {
        return std::inner_product(x.begin(), x.end(), y.begin(), Number()).real();
      };
      const double ab = dot(a, b), aa = dot(a, a), bb = dot(b, b);
      for (std::size_t k = 0; k < a.size(); ++k) {
        a[k] = a[k] * (aa > 0 ? 1 - ab / (2 * aa) : 1) + b[k] * (bb > 0 ? 1 - ab / (2 * bb) : 1);
      }
      level[i / 2] = a;
    }
  }
  return level.front();
}

Numbers reduced(const Trial& trial, std::size_t tensor) {
  Signature s = trial.signature;
  s.dtype = tensor_of(s, tensor).dtype;
  std::vector<Numbers> inputs;
  for (const int rank : trial.members) {
    const Numbers input = trial.input(rank, tensor);
    if (!trial.is_absent(rank)) inputs.push_back(input);
    if (trial.is_absent(rank) && s.op <= Adasum) inputs.emplace_back(input.size());
  }
  if (s.op != Adasum) return reference(s, inputs);
  Numbers result = adasum_of(inputs);
  for (Number& number : result) number *= s.prescale * s.postscale;
  return result;
}

std::int64_t position_in(const std::vector<int>& ranks, int rank) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

}  // namespace

std::int64_t Trial::split(int source, int target) const {
  if (is_absent(source)) return 0;
  const std::int64_t most = signature.shape[0];
  // Some ranks give no splits, and with an odd seed nobody has rows for the absent.
  if (!uneven || ((source + seed) % 3 == 0 && absent.empty()))
    return most * (1 + source % 2 * uneven);
  return is_absent(target) && seed % 2 == 1 ? 0 : most * ((source * 2 + target + seed / 2) % 3);
}

std::int64_t Trial::rows(int rank, std::size_t tensor) const {
  const auto shape = tensor_of(signature, tensor).shape;
  if (!traits_of(signature.collective).uneven) return shape.empty() ? 1 : shape[0];
  if (is_absent(rank)) return 0;
  if (signature.collective == Collective::BroadcastObject)
    return rank == signature.root ? shape[0] : 0;
  if (signature.collective == Collective::Allgather) {
    return uneven ? shape[0] * static_cast<std::int64_t>((rank + seed + tensor) % 3) : shape[0];
  }
  std::int64_t total = 0;
  for (const int target : members) total += split(rank, target);
  return total;
}

Numbers Trial::input(int rank, std::size_t tensor) const {
  const TensorView view = tensor_of(signature, tensor);
  return small_numbers(view.dtype, rank, rows(rank, tensor) * row_length(view), seed * 16 + tensor);
}

Numbers Trial::expected(int rank, std::size_t tensor) const {
  if (signature.collective == Collective::Allreduce) return reduced(*this, tensor);
  if (traits_of(signature.collective).rooted) return input(signature.root, tensor);
  const std::int64_t length = row_length(tensor_of(signature, tensor));
  Numbers result;
  if (signature.collective == Collective::Reducescatter) {
    const std::int64_t each = rows(rank, tensor) / std::ssize(members);
    const std::int64_t extra = rows(rank, tensor) % std::ssize(members);
    const std::int64_t own = position_in(members, rank);
    append_rows(result, reduced(*this, tensor), own * each + std::min(own, extra),
                each + (own < extra ? 1 : 0), length);
    return result;
  }
  for (const int source : members) {
    std::int64_t first = 0, count = rows(source, tensor);
    if (signature.collective == Collective::Alltoall) {
      for (const int target : members) first += target < rank ? split(source, target) : 0;
      count = split(source, rank);
    }
    append_rows(result, input(source, tensor), first, count, length);
  }
  return result;
}

std::string Trial::objection() const {
  const Traits& traits = traits_of(signature.collective);
  if (absent.empty()) return {};
  if (traits.rooted && is_absent(signature.root)) return "is in join() and has no values";
  if (traits.reduces && signature.op > Adasum && signature.prescale != 1)
    return "cannot have a prescale";
  if (signature.collective != Collective::Alltoall) return {};
  for (const int source : members) {
    for (const int target : absent) {
      if (split(source, target) > 0) return "would lose them";
    }
  }
  return {};
}

Attempt::Attempt(Runtime& runtime, const std::string& name, Trial trial)
    : trial_(std::move(trial)), rank_(runtime.place().rank) {
  Request request{.name = name, .signature = trial_.signature, .owner = memory_};
  Signature& s = request.signature;
  const Traits& traits = traits_of(s.collective);
  if (uses_gpu()) {
    select_gpu();
    s.device = DeviceKind::Cuda;
    request.device_index = gpu_index();
    request.stream = test_stream();
  }
  if (s.collective == Collective::Alltoall) {
    for (const int target : trial_.members) request.splits.push_back(trial_.split(rank_, target));
    const bool equal =
        std::ranges::count(request.splits, request.splits[0]) == std::ssize(request.splits);
    if (equal) request.splits.clear();
  }
  memory_->reserve(tensor_count(s));
  const auto attach = [&](std::size_t i, DataType dtype, std::vector<std::int64_t>& shape,
                          auto& to) {
    if (traits.uneven) shape[0] = trial_.rows(rank_, i);
    const Bytes given = encode(dtype, trial_.input(rank_, i));
    Memory& memory = memory_->emplace_back(given, Buffer(given, size_of(dtype) * (rank_ % 3)));
    to.input = memory.input.data();
    if (traits.uneven) {
      to.allocate = [&memory](std::size_t bytes) { return memory.output.emplace(bytes).data(); };
      return;
    }
    const bool scatters = s.collective == Collective::Reducescatter;
    const std::size_t bytes =
        scatters ? trial_.expected(rank_, i).size() * size_of(dtype) : given.size();
    memory.output = !scatters && (trial_.seed + i + rank_) % 2 == 0 ? memory.input : Buffer(bytes);
    to.output = memory.output->data();
  };
  attach(0, s.dtype, s.shape, request);
  for (TensorType& tensor : s.group) {
    attach(memory_->size(), tensor.dtype, tensor.shape, request.group.emplace_back());
  }
  work_ = runtime.submit(request);
}

testing::AssertionResult Attempt::is_right() {
  work_->wait(uses_gpu() ? test_stream() : nullptr);
  const Signature& s = trial_.signature;
  const auto failure = [&] {
    return testing::AssertionFailure()
           << name_of(s.collective) << ' ' << work_->name() << " with seed " << trial_.seed
           << " and " << name_of(s.op) << ": ";
  };
  if (!std::ranges::equal(work_->absent(), trial_.absent))
    return failure() << "other ranks are absent";
  std::vector<std::uint64_t> tally;
  for (std::size_t i = 0; i < memory_->size(); ++i) {
    const Memory& memory = (*memory_)[i];
    const DataType dtype = tensor_of(s, i).dtype;
    const Numbers actual = decode(dtype, memory.output->read()),
                  expected = trial_.expected(rank_, i);
    if (actual.size() != expected.size()) {
      return failure() << actual.size() << " values, not " << expected.size();
    }
    // With these inputs nothing else rounds.
    const bool rounds = traits_of(s.collective).reduces && (s.op == Average || s.op == Adasum);
    const double tolerance = !rounds ? 0
                                     : (s.op == Adasum ? 64 : 3) *
                                           std::abs(s.prescale * s.postscale) * epsilon_of(dtype);
    if (const std::optional<std::size_t> k = first_difference(actual, expected, tolerance)) {
      return failure() << "element " << *k << " of " << actual.size() << ' ' << name_of(dtype)
                       << " in tensor " << i << " is " << actual[*k] << ", not " << expected[*k];
    }
    if (memory.output->data() != memory.input.data() && memory.input.read() != memory.given) {
      return failure() << "its input was written";
    }
    for (const int source : traits_of(s.collective).uneven ? trial_.members : std::vector<int>()) {
      tally.push_back(s.collective == Collective::Alltoall ? trial_.split(source, rank_)
                                                           : trial_.rows(source, i));
    }
  }
  if (!std::ranges::equal(work_->tally(), tally)) return failure() << "its tally is wrong";
  return testing::AssertionSuccess();
}

testing::AssertionResult Attempt::fails_with(ErrorCode code, std::string_view text) {
  try {
    work_->wait();
  } catch (const Error& error) {
    if (error.code() == ErrorCode::Aborted) throw;
  }
  const testing::AssertionResult result = fails(code, {text}, [this] { work_->wait(); });
  for (const Memory& memory : *memory_) {
    if (memory.input.read() != memory.given) return testing::AssertionFailure() << "it wrote";
  }
  return result;
}

std::vector<int> ranks_below(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace halay::test
