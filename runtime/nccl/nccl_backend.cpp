#include "runtime/nccl/nccl_backend.h"

#include <halay/runtime.h>

#include <bit>
#include <deque>

#include "runtime/nccl/connection.h"
#include "runtime/nccl/device.h"
#include "runtime/nccl/kernels.h"
#include "runtime/nccl/plan.h"

namespace halay {
namespace cuda {
namespace {

constexpr std::size_t kBufferBytes = std::size_t{32} << 20;

// Empty where NCCL lacks the type or would give another result than a CPU. Such a load is gathered
// from all ranks and reduced by a kernel of ours.
std::optional<ncclDataType_t> native_type(const Reduction& reduction) {
  if (reduction.is_elementwise()) return std::nullopt;
  if (reduction.is_real_float() && (reduction.op == Min || reduction.op == Max))
    return std::nullopt;
  switch (reduction.dtype) {
    case DataType::Float16: return ncclFloat16;
    case DataType::BFloat16: return ncclBfloat16;
    case DataType::Float32: return ncclFloat32;
    case DataType::Float64: return ncclFloat64;
    case DataType::Int8: return ncclInt8;
    case DataType::Int32: return ncclInt32;
    case DataType::Int64: return ncclInt64;
    case DataType::UInt8: return ncclUint8;
    case DataType::UInt32: return ncclUint32;
    case DataType::UInt64: return ncclUint64;
    default: return std::nullopt;
  }
}

ncclRedOp_t native_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::Min: return ncclMin;
    case ReduceOp::Max: return ncclMax;
    case ReduceOp::Product: return ncclProd;
    default: return ncclSum;
  }
}

// How one batch is reduced: for each load a pack, a call of NCCL and an unpack.
struct Recipe {
  Reduction reduction;
  std::optional<ncclDataType_t> type;
  double pack_factor = 1;
  double unpack_factor = 1;
  const std::byte* send = nullptr;
  std::byte* receive = nullptr;
  std::vector<Load> loads;
};

Recipe make_recipe(const Reduction& reduction, const Lane& lane, std::byte* buffer, int ranks) {
  Recipe recipe{.reduction = reduction, .type = native_type(reduction), .loads = {}};
  if (!recipe.type) {
    // The gathered rows fill the buffer from its start, and this rank's own is packed behind them.
    const std::size_t row = kBufferBytes / (ranks + 1) / kUnitBytes * kUnitBytes;
    std::byte* own = buffer + row * ranks;
    recipe.send = own;
    recipe.receive = buffer;
    recipe.loads = plan_loads(lane, row, own, buffer);
    return recipe;
  }

  // NCCL adds 16-bit floats in 16 bits, so their Average divides first, lest the sum overflow. It
  // divides by a power of two, which rounds nothing up.
  const double early =
      reduction.is_16_bit_float() ? std::bit_ceil(static_cast<unsigned>(reduction.divisor)) : 1;
  recipe.pack_factor = reduction.prescale / early;
  recipe.unpack_factor = reduction.postscale * early / reduction.divisor;
  if (lane.pieces.size() > 1) {
    recipe.send = recipe.receive = buffer;
    recipe.loads = plan_loads(lane, kBufferBytes, buffer, buffer);
    return recipe;
  }

  // A lone tensor needs no buffer, and a kernel only if it is scaled.
  const Piece& piece = lane.pieces.front();
  Load& load = recipe.loads.emplace_back();
  load.bytes = piece.bytes;
  if (recipe.pack_factor != 1) load.packs = {{piece.input, piece.output, piece.bytes}};
  if (recipe.unpack_factor != 1) load.unpacks = {{piece.output, piece.output, piece.bytes}};
  recipe.send = load.packs.empty() ? piece.input : piece.output;
  recipe.receive = piece.output;
  return recipe;
}

// Everything goes to one stream of its own, in the order of the batches. The stream waits for each
// tensor's ready event, and a done event follows each batch; the host never waits for the device.
class NcclBackend final : public DeviceBackend {
 public:
  NcclBackend(mpi::Communicator members, timeline::Recorder* recorder)
      : connection_(std::move(members)), recorder_(recorder) {}
  NcclBackend(const NcclBackend&) = delete;
  NcclBackend& operator=(const NcclBackend&) = delete;

  ~NcclBackend() override {
    // At exit CUDA may have unloaded itself already, so errors mean nothing here.
    if (stream_ == nullptr || !device_->try_select()) return;
    connection_.close();
    cudaFree(buffer_);
    cudaStreamDestroy(stream_);
  }

  std::string_view name() const override { return "NCCL"; }

  std::shared_ptr<Fence> mark(int device_index, void* stream) override {
    device_->bind(device_index);
    return device_->record(static_cast<cudaStream_t>(stream));
  }

  void start(Batch& batch) override { queue_.push_back(&batch); }

  bool progress() override {
    if (!needs_polling()) return false;
    device_->select();
    if (stream_ == nullptr) set_up();
    if (!connection_.settled()) return false;
    bool moved = !queue_.empty();
    if (moved) called_ ? after_call(*queue_.front()) : call(*queue_.front());
    while (!running_.empty() && running_.front().done->has_passed()) {
      running_.front().batch->state = Batch::State::Finished;
      running_.pop_front();
      moved = true;
    }
    return moved;
  }

  bool needs_polling() const override { return !queue_.empty() || !running_.empty(); }

  void abandon() override {
    if (stream_ == nullptr || !device_->try_select()) return;
    connection_.abort();
    cudaStreamSynchronize(stream_);  // Only our own kernels are left, which wait for no rank.
  }

 private:
  struct Running {
    Batch* batch;
    std::shared_ptr<Event> done;
  };

  // All that could wait for the device is done here, before the first NCCL kernel runs.
  void set_up() {
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
          "cudaStreamCreateWithPriority");
    check(cudaMalloc(reinterpret_cast<void**>(&buffer_), kBufferBytes), "cudaMalloc");
    check(cudaMemsetAsync(buffer_, 0, kBufferBytes, stream_), "cudaMemsetAsync");
    check(load_kernels(), "loading the kernels");
  }

  void call(Batch& batch) {
    if (next_load_ == 0) {
      for (const std::shared_ptr<Fence>& ready : batch.ready) ready->order(stream_);
      if (batch.reduction) {
        recipe_ = make_recipe(*batch.reduction, batch.lanes.front(), buffer_, connection_.size());
      }
    }
    batch.reduction ? reduce(batch) : copy(batch);
    called_ = true;
  }

  void reduce(Batch& batch) {
    const Load& load = recipe_.loads[next_load_];
    const DataType dtype = recipe_.reduction.dtype;
    {
      const Phase phase(recorder_, Phase::kPack, batch);
      check(launch_copies(load.packs, dtype, recipe_.pack_factor, stream_), "the pack kernel");
    }
    const Phase phase(recorder_, "NCCL_ALLREDUCE", batch);
    if (recipe_.type) {
      connection_.check(
          ncclAllReduce(recipe_.send, recipe_.receive, load.bytes / size_of(dtype), *recipe_.type,
                        native_op(recipe_.reduction.op), connection_.get(), stream_),
          "ncclAllReduce");
    } else {
      connection_.check(ncclAllGather(recipe_.send, recipe_.receive, load.bytes, ncclUint8,
                                      connection_.get(), stream_),
                        "ncclAllGather");
    }
  }

  // NCCL merges a group into few launches, so copies need no fusion buffer.
  void copy(Batch& batch) {
    const Phase phase(recorder_, "NCCL_BCAST", batch);
    connection_.check(ncclGroupStart(), "ncclGroupStart");
    ncclResult_t failure = ncclSuccess;
    for (const Lane& lane : batch.lanes) {
      for (const Piece& piece : lane.pieces) {
        const ncclResult_t code =
            ncclBroadcast(piece.input != nullptr ? piece.input : piece.output, piece.output,
                          piece.bytes, ncclUint8, lane.source, connection_.get(), stream_);
        if (failure == ncclSuccess) failure = code;
      }
    }
    const ncclResult_t end = ncclGroupEnd();  // Also after a failure.
    connection_.check(failure, "ncclBroadcast");
    connection_.check(end, "ncclGroupEnd");
  }

  // Runs once NCCL has put the call on the stream, which it may do after the call has returned.
  void after_call(Batch& batch) {
    called_ = false;
    if (batch.reduction) {
      const Phase phase(recorder_, Phase::kUnpack, batch);
      const Load& load = recipe_.loads[next_load_];
      if (!recipe_.type) {
        check(
            launch_reduce_rows(recipe_.reduction, buffer_, connection_.size(), load.bytes, stream_),
            "the reduction kernel");
      }
      check(launch_copies(load.unpacks, recipe_.reduction.dtype, recipe_.unpack_factor, stream_),
            "the unpack kernel");
      if (++next_load_ < recipe_.loads.size()) return;
      next_load_ = 0;
    }
    running_.push_back({&batch, device_->record(stream_)});
    batch.done = running_.back().done;
    batch.state = Batch::State::Ordered;
    queue_.pop_front();
  }

  std::shared_ptr<Device> device_ = std::make_shared<Device>();
  Connection connection_;
  timeline::Recorder* recorder_;
  cudaStream_t stream_ = nullptr;
  std::byte* buffer_ = nullptr;

  std::deque<Batch*> queue_;
  Recipe recipe_;  // Of the front batch.
  std::size_t next_load_ = 0;
  bool called_ = false;
  std::deque<Running> running_;
};

}  // namespace
}  // namespace cuda

bool nccl_built() {
  return true;
}

std::unique_ptr<DeviceBackend> make_nccl_backend(mpi::Communicator members,
                                                 timeline::Recorder* recorder) {
  return std::make_unique<cuda::NcclBackend>(std::move(members), recorder);
}

}  // namespace halay
