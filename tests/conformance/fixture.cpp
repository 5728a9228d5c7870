#include "tests/conformance/fixture.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <span>

#include "tests/support/gpu.h"
#include "tests/support/ranks.h"

namespace halay::test {
namespace {

constexpr std::array kTuningNames{"Default", "Tiny", "Unfused"};
constexpr std::size_t kGuard = 64;
constexpr std::byte kGuardByte{0xa5};

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  if (uses_gpu()) return allocate_on_gpu(bytes, kGuardByte);
  auto* memory = static_cast<std::byte*>(operator new(bytes, std::align_val_t{kGuard}));
  std::fill_n(memory, bytes, kGuardByte);
  return {memory, [](std::byte* p) { operator delete(p, std::align_val_t{kGuard}); }};
}

std::size_t count_of(const std::vector<std::int64_t>& shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Settings settings_for(Tuning tuning) {
  Settings settings = Settings::from_environment();
  if (tuning == Tuning::Tiny) {
    settings.chunk_bytes = 1024;
    settings.fusion_threshold = 5000;
    settings.cache_capacity = 4;
    settings.simd = Simd::Baseline;
  } else if (tuning == Tuning::Unfused) {
    settings.fusion_threshold = 0;
    settings.cache_capacity = 0;
  }
  return settings;
}

// A stretch of an op's result: the small_numbers() of one rank, or those of all ranks reduced.
struct Stretch {
  std::optional<int> rank;
  std::size_t count;
};

std::vector<Stretch> stretches_of(const Op& op, int size) {
  const Signature& s = op.signature;
  if (s.collective == Collective::Allreduce) return {{std::nullopt, count_of(s.shape)}};
  if (s.collective == Collective::Broadcast) return {{s.root, count_of(s.shape)}};
  std::vector<Stretch> stretches;
  for (int rank = 0; rank < size; ++rank) {
    std::vector<std::int64_t> shape = s.shape;
    shape.front() = static_cast<std::int64_t>(op.work->tally()[rank]);
    stretches.push_back({rank, count_of(shape)});
  }
  return stretches;
}

std::vector<Number> expected_of(const Signature& s, const Stretch& stretch, std::size_t first,
                                unsigned seed, int size) {
  const std::size_t count = std::min(kNumbersAtOnce, stretch.count - first);
  if (stretch.rank) return small_numbers(s.dtype, *stretch.rank, count, seed, first);
  std::vector<std::vector<Number>> inputs;
  inputs.reserve(size);
  for (int rank = 0; rank < size; ++rank)
    inputs.push_back(small_numbers(s.dtype, rank, count, seed, first));
  return reference(s, inputs);
}

// For each rank of this process, a runtime for each Tuning.
class Runtimes : public testing::Environment {
 public:
  // Threads have to shut down side by side. A process leaves that to its exit.
  void TearDown() override {
    if (ranks_in_process() > 1) on_each_rank([] { own().clear(); });
  }

  static std::vector<std::unique_ptr<Runtime>>& own() {
    static auto* const all =
        new std::vector<std::vector<std::unique_ptr<Runtime>>>(ranks_in_process());
    return (*all)[rank_in_process()];
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): as GoogleTest registers its tests.
const testing::Environment* const kRuntimes = testing::AddGlobalTestEnvironment(new Runtimes);

}  // namespace

Buffer::Buffer(std::size_t size, std::size_t misalignment)
    : offset_(kGuard + misalignment), size_(size), memory_(allocate(offset_ + size + kGuard)) {}

Buffer::Buffer(const Bytes& content, std::size_t misalignment)
    : Buffer(content.size(), misalignment) {
  if (uses_gpu()) {
    upload(data(), content.data(), size_);
  } else {
    std::ranges::copy(content, data());
  }
}

Bytes Buffer::read() const {
  Bytes all(offset_ + size_ + kGuard);
  if (uses_gpu()) {
    download(all.data(), memory_.get(), all.size());
  } else {
    std::copy_n(memory_.get(), all.size(), all.data());
  }
  const std::byte *first = all.data() + offset_, *last = first + size_;
  EXPECT_EQ(
      std::count(first - offset_, first, kGuardByte) + std::count(last, last + kGuard, kGuardByte),
      offset_ + kGuard)
      << "bytes next to a tensor were written";
  return {first, last};
}

Bytes Op::bytes() {
  work->wait(uses_gpu() ? test_stream() : nullptr);
  return output->value().read();
}

Runtime& Conformance::runtime(Tuning tuning) {
  std::vector<std::unique_ptr<Runtime>>& runtimes = Runtimes::own();
  while (runtimes.size() < kTuningNames.size()) {
    runtimes.push_back(make_runtime(settings_for(static_cast<Tuning>(runtimes.size()))));
  }
  return *runtimes[static_cast<std::size_t>(tuning)];
}

bool Conformance::on_gpu() {
  return uses_gpu();
}

Op Conformance::start(const std::string& name, Signature signature, const Bytes& input, Into into,
                      Runtime& on) {
  if (uses_gpu()) select_gpu();
  signature.device = uses_gpu() ? DeviceKind::Cuda : DeviceKind::Cpu;
  // Ranks differ in alignment, as views of tensors do.
  const std::size_t misalignment = size_of(signature.dtype) * (on.place().rank % 3);
  Op op{signature, Buffer(input, misalignment), std::make_shared<std::optional<Buffer>>()};
  Request request{.name = name,
                  .signature = signature,
                  .input = op.input.data(),
                  .device_index = uses_gpu() ? gpu_index() : 0,
                  .stream = uses_gpu() ? test_stream() : nullptr};
  if (signature.collective == Collective::Allgather) {
    request.allocate = [output = op.output](std::size_t bytes) {
      return output->emplace(bytes).data();
    };
  } else {
    *op.output = into == Into::Same ? op.input : Buffer(Bytes(input.size(), std::byte{0x5a}));
    request.output = op.output->value().data();
  }
  request.owner = std::make_shared<Op>(Op{{}, op.input, op.output});
  op.work = on.submit(request);
  return op;
}

void Conformance::run(Request request) {
  if (uses_gpu()) {
    select_gpu();
    request.signature.device = DeviceKind::Cuda;
    request.device_index = gpu_index();
    request.stream = test_stream();
  }
  runtime().submit(request).wait(request.stream);
}

Op Conformance::start_small(const std::string& name, const Signature& signature, unsigned seed,
                            Into into) {
  const Bytes input = small_bytes(signature.dtype, rank(), count_of(signature.shape), seed);
  return start(name, signature, input, into);
}

testing::AssertionResult Conformance::is_right(Op& op, unsigned seed) {
  const Signature& s = op.signature;
  const Bytes bytes = op.bytes();
  const std::vector<Stretch> stretches = stretches_of(op, size());
  const std::size_t width = size_of(s.dtype);
  std::size_t count = 0;
  for (const Stretch& stretch : stretches) count += stretch.count;
  if (bytes.size() != count * width)
    return testing::AssertionFailure() << bytes.size() << " bytes, not " << count * width;
  // With these inputs only a division rounds.
  const bool rounds = s.collective == Collective::Allreduce && s.op == Average;
  const double tolerance =
      rounds ? 3 * std::abs(s.prescale * s.postscale) * epsilon_of(s.dtype) : 0;
  std::size_t done = 0;
  for (const Stretch& stretch : stretches) {
    for (std::size_t first = 0; first < stretch.count; first += kNumbersAtOnce) {
      const std::vector<Number> expected = expected_of(s, stretch, first, seed, size());
      const std::vector<Number> actual =
          decode(s.dtype, std::span(bytes).subspan(done * width, expected.size() * width));
      if (const std::optional<std::size_t> i = first_difference(actual, expected, tolerance)) {
        return testing::AssertionFailure()
               << name_of(s.collective) << ' ' << op.work->name() << ", " << name_of(s.op) << " of "
               << count << ' ' << name_of(s.dtype) << ": element " << done + *i << " is "
               << actual[*i] << ", not " << expected[*i];
      }
      done += expected.size();
    }
  }
  return testing::AssertionSuccess();
}

void Conformance::expect_same_everywhere(const Bytes& bytes) {
  const std::string own(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  EXPECT_TRUE(broadcast_beside_halay(own, 0) == own) << "this rank's bits are not rank 0's";
}

INSTANTIATE_TEST_SUITE_P(Tuned, Conformance,
                         testing::Values(Tuning::Default, Tuning::Tiny, Tuning::Unfused),
                         [](const testing::TestParamInfo<Tuning>& test) {
                           return kTuningNames.at(test.index);
                         });

}  // namespace halay::test
