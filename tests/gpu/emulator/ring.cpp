#include "tests/gpu/emulator/ring.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <thread>
#include <utility>

#include "tests/gpu/emulator/machine.h"
#include "tests/gpu/emulator/memory.h"

namespace halay::emulator {
namespace {

constexpr int kMostRanks = 8;
constexpr std::size_t kRoundBytes = std::size_t{1} << 20;

template <typename Visit>
auto with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclFloat16: return visit(__half{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    case ncclInt8: return visit(std::int8_t{});
    case ncclInt32: return visit(std::int32_t{});
    case ncclInt64: return visit(std::int64_t{});
    case ncclUint8: return visit(std::uint8_t{});
    case ncclUint32: return visit(std::uint32_t{});
    case ncclUint64: return visit(std::uint64_t{});
    default: report_violation("NCCL got a type that not every version has");
  }
}

template <typename T>
T combine(T a, T b, ncclRedOp_t op) {
  if constexpr (std::is_integral_v<T>) {
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): these are numbers.
    const auto x = static_cast<std::uint64_t>(a), y = static_cast<std::uint64_t>(b);
    if (op == ncclSum || op == ncclProd) return static_cast<T>(op == ncclSum ? x + y : x * y);
    return op == ncclMin ? std::min(a, b) : std::max(a, b);
  } else {
    using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
    const auto x = static_cast<Wide>(a), y = static_cast<Wide>(b);
    if (op == ncclSum || op == ncclProd) return static_cast<T>(op == ncclSum ? x + y : x * y);
    return static_cast<T>(op == ncclMin ? std::fmin(x, y) : std::fmax(x, y));
  }
}

std::string describe(const Collective::Terms& terms) {
  constexpr std::array kNames{"ncclAllReduce", "ncclAllGather", "ncclBroadcast",
                              "ncclReduceScatter"};
  return concat(kNames.at(static_cast<std::size_t>(terms.kind)), "(count ", terms.count, ", type ",
                terms.type, ", op ", terms.op, ", root ", terms.root, ") with ",
                terms.left_in_group, " more in its group");
}

}  // namespace

// What one rank writes. In each round it posts its data, and then reads everybody's.
struct Ring::Seat {
  std::atomic<bool> taken;
  std::array<char, 256> gpu;
  std::atomic<std::uint64_t> posted, read;
  Collective::Terms terms;
  alignas(16) std::array<std::byte, kRoundBytes> data;

  // To one peer. It holds a part of one send at a time.
  struct Pipe {
    std::atomic<bool> full;
    std::size_t total;
    std::array<std::byte, kRoundBytes / 16> data;
  };
  std::array<Pipe, kMostRanks> pipes;
};

std::size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof(value); });
}

// The path of a file without a name, so that a killed job leaves nothing behind.
ncclUniqueId Ring::make_id() {
  const int file = memfd_create("emulated-nccl", MFD_CLOEXEC);
  require(ftruncate(file, sizeof(Seat) * kMostRanks) == 0, "no memory for NCCL");
  ncclUniqueId id{};
  concat("/proc/", getpid(), "/fd/", file).copy(id.internal, sizeof(id.internal) - 1);
  return id;
}

Ring::Ring(const ncclUniqueId& id, int rank, int size, const std::string& gpu)
    : rank_(rank), size_(size) {
  require(rank >= 0 && rank < size && size <= kMostRanks, "rank ", rank, " of ", size, " joins");
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  void* memory = mmap(nullptr, sizeof(Seat) * size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(memory != MAP_FAILED, "NCCL got an id that no rank has made");
  close(file);
  seats_ = static_cast<Seat*>(memory);
  gpu.copy(seats_[rank].gpu.data(), seats_[rank].gpu.size() - 1);
  require(!seats_[rank].taken.exchange(true), "an id is used twice by rank ", rank);
}

Ring::~Ring() {
  munmap(seats_, sizeof(Seat) * size_);
}

bool Ring::is_complete() const {
  return std::all_of(seats_, seats_ + size_, [](const Seat& seat) { return seat.taken.load(); });
}

bool Ring::has_duplicate_gpus() const {
  std::set<std::string> gpus;
  for (int rank = 0; rank < size_; ++rank) gpus.insert(seats_[rank].gpu.data());
  return std::ssize(gpus) < size_;
}

bool Ring::wait_for_all(std::atomic<std::uint64_t> Seat::* counter,
                        const std::atomic<bool>& stop) const {
  for (int rank = 0; rank < size_; ++rank) {
    while (seats_[rank].*counter < round_) {
      if (stop) return false;
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
  return true;
}

bool Ring::run(const Collective& call, const std::atomic<bool>& stop) {
  Seat& own = seats_[rank_];
  const std::size_t each = call.terms.count * size_of(call.terms.type);
  const bool scatters = call.terms.kind == Collective::Kind::ReduceScatter;
  for (std::size_t offset = 0, bytes = 0; offset < each * (scatters ? size_ : 1); offset += bytes) {
    bytes = std::min(kRoundBytes, each - offset % each);
    if (!wait_for_all(&Seat::read, stop)) return false;
    own.terms = call.terms;
    if (call.terms.kind != Collective::Kind::Broadcast || call.terms.root == rank_) {
      std::memcpy(own.data.data(), reach(call.send + offset, bytes, "NCCL").get(), bytes);
    }
    own.posted = ++round_;
    if (!wait_for_all(&Seat::posted, stop)) return false;
    for (int rank = 0; rank < size_; ++rank) {
      if (seats_[rank].terms == call.terms) continue;
      report_violation(
          concat(describe(call.terms), " meets rank ", rank, "'s ", describe(seats_[rank].terms)));
    }
    if (!scatters || std::cmp_equal(offset / each, rank_)) consume(call, offset % each, bytes);
    own.read = round_;
  }
  return true;
}

bool Ring::run_pairwise(std::span<const Collective> calls, const std::atomic<bool>& stop) {
  std::vector<std::size_t> done(calls.size());
  while (!stop) {
    bool moved = false;
    std::set<std::pair<Collective::Kind, int>> busy;  // Calls for one pipe keep their order.
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const Collective::Terms& terms = calls[i].terms;
      if (done[i] == terms.count * size_of(terms.type)) continue;
      if (busy.emplace(terms.kind, terms.root).second) moved |= transfer(calls[i], done[i]);
    }
    if (busy.empty()) return true;
    if (!moved) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
  return false;
}

bool Ring::transfer(const Collective& call, std::size_t& done) {
  const bool sends = call.terms.kind == Collective::Kind::Send;
  const int peer = call.terms.root;
  Seat::Pipe& pipe = sends ? seats_[rank_].pipes.at(peer) : seats_[peer].pipes.at(rank_);
  if (pipe.full == sends) return false;
  const std::size_t total = call.terms.count * size_of(call.terms.type);
  const std::size_t bytes = std::min(pipe.data.size(), total - done);
  if (sends) {
    pipe.total = total;
    std::memcpy(pipe.data.data(), reach(call.send + done, bytes, "NCCL").get(), bytes);
  } else {
    require(pipe.total == total, "an ncclRecv of ", total, " bytes meets a send of ", pipe.total);
    std::memcpy(reach(call.receive + done, bytes, "NCCL").get(), pipe.data.data(), bytes);
  }
  pipe.full = sends;
  done += bytes;
  return true;
}

void Ring::consume(const Collective& call, std::size_t offset, std::size_t bytes) const {
  const auto copy = [&](int source, std::size_t place) {
    std::memcpy(reach(call.receive + place + offset, bytes, "NCCL").get(),
                seats_[source].data.data(), bytes);
  };
  if (call.terms.kind == Collective::Kind::Broadcast) return copy(call.terms.root, 0);
  if (call.terms.kind == Collective::Kind::AllGather) {
    for (int rank = 0; rank < size_; ++rank) {
      copy(rank, rank * call.terms.count * size_of(call.terms.type));
    }
    return;
  }
  const std::shared_ptr<std::byte> output = reach(call.receive + offset, bytes, "NCCL");
  with_type(call.terms.type, [&]<typename T>(T) {
    const auto input = [this](std::size_t rank) {
      return reinterpret_cast<const T*>(seats_[rank % size_].data.data());
    };
    auto* const result = reinterpret_cast<T*>(output.get());
    const std::size_t count = bytes / sizeof(T), slice = count / size_ + 1;
    for (std::size_t first = 0, begin = 0; begin < count; ++first, begin += slice) {
      const std::size_t end = std::min(begin + slice, count);
      std::copy(input(first) + begin, input(first) + end, result + begin);
      for (int step = 1; step < size_; ++step) {
        const T* next = input(first + step);
        for (std::size_t i = begin; i < end; ++i)
          result[i] = combine(result[i], next[i], call.terms.op);
      }
    }
  });
}

}  // namespace halay::emulator
