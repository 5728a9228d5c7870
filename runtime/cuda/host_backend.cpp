#include "runtime/cuda/host_backend.h"

#include "runtime/cuda/stream.h"
#include "runtime/fusion/chunks.h"

namespace halay::cuda {
namespace {

// Several chunks are under way at once, so the copies overlap the work on the host. A slot's next
// fetch follows its last return in the stream, and the host touches it only after that fetch.
class HostBackend final : public Backend {
 public:
  HostBackend(Backend& on_host, const std::shared_ptr<Device>& device, timeline::Recorder* recorder)
      : on_host_(on_host), device_(device), stream_(device, recorder) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kSlots * kSlotBytes), "cudaMallocHost");
    pinned_.reset(static_cast<std::byte*>(memory));
  }

  std::string_view name() const override { return "HOST"; }
  void start(Batch& batch) override { queue_.push(batch); }

  bool progress() override {
    const std::uint64_t before = fetched_ + started_ + returned_;
    if (!queue_.empty() && fetched_ - returned_ < kSlots) fetch(fetched_++ % kSlots);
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
    return stream_.drain();
  }

 private:
  static constexpr std::size_t kSlots = 4;
  static constexpr std::size_t kSlotBytes = std::size_t{4} << 20;

  struct Slot {
    Chunk chunk;
    Batch on_host;  // A lane of one piece for each of the chunk's lanes that is not empty.
    std::shared_ptr<Event> fetched;
  };

  struct FreeHost {
    void operator()(std::byte* memory) const { cudaFreeHost(memory); }
  };

  void fetch(std::size_t index) {
    Slot& slot = slots_[index];
    slot.chunk = queue_.pop(kSlotBytes / queue_.front().lanes.size());
    Batch& batch = *slot.chunk.batch;
    slot.chunk.range.begin == 0 ? stream_.begin(batch) : stream_.note(batch, {});
    slot.on_host.id = batch.id;
    slot.on_host.reduction = batch.reduction;
    slot.on_host.state = Batch::State::Running;
    slot.on_host.lanes.clear();

    std::byte* room = pinned_.get() + index * kSlotBytes;
    for (const Lane& lane : batch.lanes) {
      const Range range = slot.chunk.range.within(lane);
      if (range.size() == 0) continue;
      const bool own = lane.pieces.front().input != nullptr;
      slot.on_host.lanes.emplace_back(lane.source).append(own ? room : nullptr, room, range.size());
      lane.for_each(range.begin, range.end, [&](const Piece& piece) {
        if (own) copy(room + piece.offset, piece.input, piece.bytes, cudaMemcpyDeviceToHost);
      });
      room += range.size();
    }
    stream_.note(batch, "MEMCPY_IN_HOST_BUFFER");
    slot.fetched = device_->record(stream_.get());
  }

  void send_back(const Slot& slot) {
    Batch& batch = *slot.chunk.batch;
    stream_.note(batch, {});
    auto result = slot.on_host.lanes.begin();
    for (const Lane& lane : batch.lanes) {
      const Range range = slot.chunk.range.within(lane);
      if (range.size() == 0) continue;
      const std::byte* room = (result++)->pieces.front().output;
      lane.for_each(range.begin, range.end, [&](const Piece& piece) {
        if (!batch.reduction && piece.input == piece.output) return;
        copy(piece.output, room + piece.offset, piece.bytes, cudaMemcpyHostToDevice);
      });
    }
    stream_.note(batch, "MEMCPY_OUT_HOST_BUFFER");
    if (slot.chunk.last) stream_.end(batch);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes, cudaMemcpyKind kind) const {
    check(cudaMemcpyAsync(to, from, bytes, kind, stream_.get()), "cudaMemcpyAsync");
  }

  Backend& on_host_;
  std::shared_ptr<Device> device_;
  Stream stream_;
  std::unique_ptr<std::byte, FreeHost> pinned_;
  ChunkQueue queue_;
  std::array<Slot, kSlots> slots_;
  std::uint64_t fetched_ = 0, started_ = 0, returned_ = 0;  // Chunks.
};

}  // namespace

std::unique_ptr<Backend> make_host_backend(Backend& on_host, const std::shared_ptr<Device>& device,
                                           timeline::Recorder* recorder) {
  return std::make_unique<HostBackend>(on_host, device, recorder);
}

}  // namespace halay::cuda
