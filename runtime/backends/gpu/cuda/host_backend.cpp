#include "runtime/backends/gpu/cuda/host_backend.h"

#include "runtime/backends/chunks.h"
#include "runtime/backends/gpu/cuda/stream.h"

namespace halay::cuda {
namespace {

// Several chunks are under way at once, so the copies overlap the work on the host. A slot's next
// fetch follows its last return in the stream, and the host touches it only after that fetch.
class HostBackend final : public Backend {
 public:
  HostBackend(Backend& on_host, const std::shared_ptr<Device>& device)
      : on_host_(on_host), device_(device), stream_(device) {
    for (Slot& slot : slots_) make_room(slot, kSlotBytes);
  }

  std::string_view name() const override { return "HOST"; }
  void start(Batch& batch) override { queue_.push(batch); }

  bool progress() override {
    const std::uint64_t before = fetched_ + started_ + returned_;
    if (!queue_.empty() && fetched_ - returned_ < kSlots) fetch(slots_[fetched_++ % kSlots]);
    if (Slot& slot = slots_[started_ % kSlots]; started_ < fetched_ && slot.fetched->has_passed()) {
      on_host_.start(slot.on_host);
      ++started_;
    }
    const bool moved = on_host_.progress();
    if (Slot& slot = slots_[returned_ % kSlots];
        returned_ < started_ && slot.on_host.state == Batch::State::Finished) {
      send_back(slot);
      ++returned_;
    }
    const std::size_t passed = stream_.count_passed();
    stream_.finish(passed);
    return moved || passed > 0 || fetched_ + started_ + returned_ != before;
  }

  bool needs_polling() const override { return returned_ != fetched_ || stream_.has_batches(); }

  bool abandon() override {
    on_host_.abandon();
    return drain(stream_.get());
  }

 private:
  static constexpr std::size_t kSlots = 4;
  static constexpr std::size_t kSlotBytes = std::size_t{4} << 20;

  struct Slot {
    Chunk chunk;
    Batch on_host;  // The chunk's lanes in `memory`.
    std::shared_ptr<Event> fetched;
    std::span<std::byte> memory;
  };

  struct FreeHost {
    void operator()(std::byte* memory) const { cudaFreeHost(memory); }
  };

  // Smaller memory is kept, since the device may still be reading it.
  void make_room(Slot& slot, std::size_t bytes) {
    if (bytes <= slot.memory.size()) return;
    bytes = std::max(bytes, 2 * slot.memory.size());
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), "cudaMallocHost");
    slot.memory = {pinned_.emplace_back(static_cast<std::byte*>(memory)).get(), bytes};
  }

  // Calls `visit` with each of the batch's lanes, the chunk's part of it, and where that is staged.
  template <typename Visit>
  static void for_each_lane(const Slot& slot, Visit visit) {
    std::byte* room = slot.memory.data();
    for (const auto lanes : {&Batch::lanes, &Batch::incoming}) {
      for (const Lane& lane : slot.chunk.batch->*lanes) {
        const Range range = slot.chunk.range.within(lane);
        visit(lanes, lane, range, room);
        room += range.size();
      }
    }
  }

  void fetch(Slot& slot) {
    // Adasum needs whole tensors.
    const Batch& next = queue_.front();
    const std::size_t bytes = next.is_adasum()
                                  ? next.lanes.front().bytes + kCutBytes
                                  : kSlotBytes / (next.lanes.size() + next.incoming.size());
    make_room(slot, bytes);
    slot.chunk = queue_.pop(bytes);
    Batch& batch = *slot.chunk.batch;
    if (slot.chunk.range.begin == 0) {
      stream_.begin(batch);
    } else {
      stream_.note(batch, {});
    }
    slot.on_host = {};
    slot.on_host.count_as(batch);
    slot.on_host.kind = batch.kind;
    slot.on_host.reduction = batch.reduction;
    if (batch.scatters()) slot.on_host.scatter_bytes = slot.chunk.range.size();

    for_each_lane(slot, [&](auto lanes, const Lane& lane, Range range, std::byte* room) {
      if (range.size() == 0 && !batch.scatters()) return;
      Lane& staged = (slot.on_host.*lanes).emplace_back(lane.source);
      lane.for_each(range.begin, range.end, [&](const Piece& piece) {
        std::byte* place = room + piece.offset;
        staged.append(piece.input != nullptr ? place : nullptr, place, piece.bytes);
        if (piece.input != nullptr) copy(place, piece.input, piece.bytes, cudaMemcpyDeviceToHost);
      });
    });
    stream_.note(batch, "MEMCPY_IN_HOST_BUFFER");
    slot.fetched = device_->record(stream_.get());
  }

  void send_back(const Slot& slot) {
    Batch& batch = *slot.chunk.batch;
    stream_.note(batch, {});
    for_each_lane(slot, [&](auto /*lanes*/, const Lane& lane, Range range, const std::byte* room) {
      lane.for_each(range.begin, range.end, [&](const Piece& piece) {
        if (piece.output == nullptr || (!batch.reduces() && piece.input == piece.output)) return;
        copy(piece.output, room + piece.offset, piece.bytes, cudaMemcpyHostToDevice);
      });
    });
    stream_.note(batch, "MEMCPY_OUT_HOST_BUFFER");
    if (slot.chunk.last) stream_.end(batch);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, cudaMemcpyKind kind) const {
    check(cudaMemcpyAsync(to, from, bytes, kind, stream_.get()), "cudaMemcpyAsync");
  }

  Backend& on_host_;
  std::shared_ptr<Device> device_;
  Stream stream_;
  std::vector<std::unique_ptr<std::byte, FreeHost>> pinned_;
  ChunkQueue queue_;
  std::array<Slot, kSlots> slots_;
  std::uint64_t fetched_ = 0, started_ = 0, returned_ = 0;  // Chunks.
};

}  // namespace

std::unique_ptr<Backend> make_host_backend(Backend& on_host,
                                           const std::shared_ptr<Device>& device) {
  return std::make_unique<HostBackend>(on_host, device);
}

}  // namespace halay::cuda
