#include "runtime/backends/gpu/nccl/nccl_backend.h"

#include <halay/runtime.h>

#include "runtime/backends/adasum/adasum.h"
#include "runtime/backends/gpu/cuda/scratch.h"
#include "runtime/backends/gpu/cuda/stream.h"
#include "runtime/backends/gpu/nccl/connection.h"
#include "runtime/backends/gpu/nccl/kernels.h"
#include "runtime/backends/gpu/nccl/plan.h"

namespace halay {
namespace cuda {
namespace {

struct FreeOnDevice {
  void operator()(std::byte* memory) const { cudaFree(memory); }
};

using DeviceMemory = std::unique_ptr<std::byte, FreeOnDevice>;

DeviceMemory allocate(std::size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc of the fusion buffer");
  return DeviceMemory(static_cast<std::byte*>(memory));
}

// Everything goes to one stream, in the order of the batches, and the host never waits for it.
class NcclBackend final : public Backend {
 public:
  // All that could wait for the device is done here, before the first NCCL kernel runs.
  NcclBackend(const Channel& members, const std::shared_ptr<Device>& device,
              std::function<void()> wake)
      : stream_(device),
        buffer_(allocate(kBufferBytes)),
        plan_({buffer_.get(), kBufferBytes}, members.size()),
        connection_(members, device, stream_.get(), std::move(wake)) {
    // The padding between tensors is reduced too.
    check(cudaMemsetAsync(buffer_.get(), 0, kBufferBytes, stream_.get()), "cudaMemsetAsync");
    check(load_kernels(), "loading the kernels");
  }

  std::string_view name() const override { return "NCCL"; }
  void start(Batch& batch) override { queue_.push_back(&batch); }

  bool progress() override {
    // A failed kernel may end too. So the events come first, and count only if no error follows.
    const std::size_t passed = stream_.count_passed();
    const bool settled = connection_.settled();
    stream_.finish(passed);
    if (!settled || queue_.empty()) return passed > 0;
    if (called_.empty()) {
      call(*queue_.front());
    } else {
      after_call(*queue_.front());
    }
    return true;
  }

  bool needs_polling() const override { return !queue_.empty() || stream_.has_batches(); }

  bool abandon() override { return connection_.abort() && drain(stream_.get()); }

 private:
  void call(Batch& batch) {
    stream_.begin(batch);
    has_loads_ = false;
    switch (batch.kind) {
      case Batch::Kind::Allreduce:
        plan_.start(batch.reduction, batch.lanes.front());
        call_next_load(batch);
        break;
      case Batch::Kind::Reducescatter:
        plan_.start_scatter(batch, connection_.rank());
        call_next_load(batch);
        break;
      case Batch::Kind::Alltoall:
        connection_.exchange(batch.lanes, batch.incoming);
        called_ = "NCCL_ALLTOALL";
        break;
      case Batch::Kind::Allgather: {
        const Piece& own = batch.lanes[connection_.rank()].pieces.front();
        connection_.all_gather(own.input, batch.lanes.front().pieces.front().output, own.bytes);
        called_ = "NCCL_ALLGATHER";
        break;
      }
      case Batch::Kind::Broadcast:
        if (plan_.start_gather(batch, connection_.rank())) {
          call_next_load(batch);
          break;
        }
        connection_.broadcast(batch.lanes);
        called_ = "NCCL_BCAST";
        break;
    }
  }

  void call_next_load(Batch& batch) {
    has_loads_ = true;
    plan_.advance();
    const Load& load = plan_.load();
    copy(batch, load.packs, plan_.pack_factor(), Phase::kPack);
    if (plan_.slices() || (batch.scatters() && plan_.gathers())) {
      connection_.exchange_rows(load.send, load.receive, load.bytes);
      called_ = "NCCL_ALLTOALL";
    } else if (batch.scatters()) {
      connection_.reduce_scatter(load.send, load.receive, load.bytes, batch.reduction);
      called_ = "NCCL_REDUCESCATTER";
    } else if (plan_.gathers() || !batch.reduces()) {
      connection_.all_gather(load.send, load.receive, load.bytes);
      called_ = "NCCL_ALLGATHER";
    } else {
      connection_.all_reduce(load.send, load.receive, load.bytes, batch.reduction);
      called_ = "NCCL_ALLREDUCE";
    }
  }

  // Runs once NCCL has put the call on the stream, which it may do after the call has returned.
  void after_call(Batch& batch) {
    stream_.note(batch, std::exchange(called_, {}));
    if (has_loads_) {
      const Load& load = plan_.load();
      if (plan_.gathers() && !std::exchange(is_returning_slices_, false)) {
        check(launch_reduce_rows(batch.reduction, load.receive, connection_.size(), load.bytes,
                                 stream_.get()),
              "the reduction kernel");
        stream_.note(batch, "REDUCE_GATHERED");
        if (plan_.slices()) {
          return_slices(load);
          return;
        }
      }
      copy(batch, load.unpacks, plan_.unpack_factor(), Phase::kUnpack);
      if (!plan_.is_last()) {
        call_next_load(batch);
        return;
      }
    }
    stream_.end(batch);
    queue_.pop_front();
  }

  void return_slices(const Load& load) {
    connection_.all_gather(load.receive, load.joined, load.bytes);
    called_ = "NCCL_ALLGATHER";
    is_returning_slices_ = true;
  }

  void copy(Batch& batch, std::span<const Copy> copies, double factor, std::string_view phase) {
    if (copies.empty()) return;
    const DataType dtype = batch.reduces() ? batch.reduction.dtype : DataType::UInt8;
    check(launch_copies(copies, dtype, factor, stream_.get()), "the copy kernel");
    stream_.note(batch, phase);
  }

  Stream stream_;
  DeviceMemory buffer_;
  Plan plan_;  // Of the front batch.
  Connection connection_;
  std::deque<Batch*> queue_;
  std::string_view called_;  // The phase of the call that NCCL is putting on the stream, if any.
  bool has_loads_ = false;   // Whether the front batch goes through the plan.
  bool is_returning_slices_ = false;
};

class GpuProcessor final : public adasum::Processor {
 public:
  explicit GpuProcessor(std::shared_ptr<Scratch> scratch) : scratch_(std::move(scratch)) {}

  std::shared_ptr<std::byte> allocate(std::size_t bytes, Batch& first) override {
    std::shared_ptr<std::byte> memory = scratch_->allocate(bytes, std::array{std::byte{0}});
    first.ready.push_back(scratch_->mark());
    return memory;
  }

  int buckets() const override { return 32; }

  void compute(std::span<const adasum::Level> tensors, const Batch& before, Batch& after) override {
    if (before.done) before.done->order(scratch_->stream());
    for (const adasum::Level& level : tensors) {
      check(launch_adasum(level, scratch_->stream()), "the Adasum kernels");
    }
    after.ready.push_back(scratch_->mark());
  }

 private:
  std::shared_ptr<Scratch> scratch_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl_backend(const Channel& members,
                                           const std::shared_ptr<Device>& device,
                                           const std::shared_ptr<Scratch>& scratch,
                                           const std::function<void()>& wake) {
  return adasum::add_to(std::make_unique<NcclBackend>(members, device, wake),
                        std::make_unique<GpuProcessor>(scratch), members.rank(), members.size());
}

int nccl_version() {
  int version = 0;
  if (ncclGetVersion(&version) == ncclSuccess) return version;
  throw Error(ErrorCode::Aborted, "ncclGetVersion failed");
}

}  // namespace cuda

bool nccl_built() {
  return true;
}

}  // namespace halay
