#include "runtime/cuda/gpu_backend.h"

#include <halay/runtime.h>

#include <bit>

#include "runtime/common/log.h"
#include "runtime/common/text.h"
#include "runtime/cuda/choice.h"
#include "runtime/cuda/device.h"
#include "runtime/cuda/host_backend.h"
#include "runtime/nccl/nccl_backend.h"

namespace halay {
namespace cuda {
namespace {

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return properties;
}

int count_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

std::string format_cuda_version(int version) {
  return concat(version / 1000, '.', version % 1000 / 10);
}

// Owns the device, selects it on whichever thread calls, and passes batches to the chosen back end.
class GpuBackend final : public DeviceBackend {
 public:
  GpuBackend(mpi::Communicator members, std::unique_ptr<Backend> on_host, const Tree& tree,
             const Settings& settings, timeline::Recorder* recorder)
      : members_(std::move(members)),
        on_host_(std::move(on_host)),
        tree_(tree),
        settings_(settings),
        recorder_(recorder) {}
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;
  ~GpuBackend() override { enter(); }

  std::string_view name() const override { return chosen_ ? chosen_->name() : ""; }

  std::string_view way() const override {
    const char* way = way_;
    return way;
  }

  std::shared_ptr<Fence> mark(int device_index, void* stream) override {
    device_->bind(device_index);
    device_->select();
    auto* const own = static_cast<cudaStream_t>(stream);
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(own, &capture), "cudaStreamIsCapturing");
    if (capture != cudaStreamCaptureStatusNone) {
      throw Error(ErrorCode::InvalidArgument,
                  "its stream is being captured, and a collective cannot be part of a CUDA graph");
    }
    return device_->record(own);
  }

  std::shared_ptr<Fence> mark_again(void* stream) override {
    // That handle would mean this thread's stream. The legacy stream waits for every thread's.
    return device_->record(stream == cudaStreamPerThread ? cudaStreamLegacy
                                                         : static_cast<cudaStream_t>(stream));
  }

  void enter() noexcept override {
    // A failure shows at the next call that is checked.
    if (device_->index() >= 0) device_->try_select();
  }

  void start(Batch& batch) override {
    chosen_ ? chosen_->start(batch) : waiting_.push_back(&batch);
  }

  bool progress() override {
    device_->select();
    const IgnoreCaptures ignore_captures;
    if (chosen_) return chosen_->progress();
    if (!exchange_cards()) return false;
    choose_backend();
    for (Batch* batch : std::exchange(waiting_, {})) chosen_->start(*batch);
    return true;
  }

  bool needs_polling() const override {
    return chosen_ ? chosen_->needs_polling() : !waiting_.empty();
  }

  bool abandon() override {
    enter();
    if (!chosen_) return true;
    const IgnoreCaptures ignore_captures;
    if (!let_go_) let_go_ = chosen_->abandon();
    return *let_go_;
  }

 private:
  bool exchange_cards() {
    if (cards_.empty()) {
      cards_.resize(members_.size());
      cards_[members_.rank()] = {std::bit_cast<Uuid>(properties_of(device_->index()).uuid),
                                 device_->index(), count_gpus(), nccl_version()};
      if (members_.size() == 1) return true;
      mpi::check(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, cards_.data(), sizeof(Card), MPI_BYTE,
                                members_.get(), &exchange_),
                 "MPI_Iallgather");
    }
    return mpi::test({&exchange_, 1});
  }

  void choose_backend() {
    const Choice choice = choose(cards_, tree_, settings_.gpu_operations);
    const char* way = choice.nccl ? "nccl" : "host";
    if (members_.rank() == 0) {
      if (!choice.warning.empty()) log(settings_.log_level, LogLevel::Warning, choice.warning);
      log(settings_.log_level, LogLevel::Info, concat("GPU back end: ", way));
    }
    chosen_ = choice.nccl ? make_nccl_backend(members_, device_, recorder_)
                          : make_host_backend(*on_host_, device_, recorder_);
    way_ = way;
  }

  mpi::Communicator members_;
  std::unique_ptr<Backend> on_host_;
  const Tree& tree_;
  const Settings& settings_;
  timeline::Recorder* recorder_;
  std::shared_ptr<Device> device_ = std::make_shared<Device>();

  std::vector<Card> cards_;
  MPI_Request exchange_ = MPI_REQUEST_NULL;
  std::vector<Batch*> waiting_;  // For the choice.
  std::unique_ptr<Backend> chosen_;
  std::atomic<const char*> way_ = "";
  std::optional<bool> let_go_;  // What abandon() found.
};

}  // namespace
}  // namespace cuda

bool cuda_built() {
  return true;
}

std::unique_ptr<DeviceBackend> make_gpu_backend(mpi::Communicator members,
                                                std::unique_ptr<Backend> on_host, const Tree& tree,
                                                const Settings& settings,
                                                timeline::Recorder* recorder) {
  return std::make_unique<cuda::GpuBackend>(std::move(members), std::move(on_host), tree, settings,
                                            recorder);
}

CudaInventory take_cuda_inventory() {
  CudaInventory inventory{.version = cuda::format_cuda_version(CUDART_VERSION)};
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0) {
    inventory.problem = "no NVIDIA driver was found";
    return inventory;
  }
  inventory.driver = cuda::format_cuda_version(driver);
  try {
    for (int index = 0, count = cuda::count_gpus(); index < count; ++index) {
      const cudaDeviceProp gpu = cuda::properties_of(index);
      inventory.gpus.push_back(concat(gpu.name, ", sm_", gpu.major, gpu.minor, ", ",
                                      gpu.totalGlobalMem >> 20, " MiB, ",
                                      cuda::format_uuid(std::bit_cast<cuda::Uuid>(gpu.uuid))));
    }
  } catch (const Error& error) {
    inventory.problem = error.reason();
  }
  return inventory;
}

}  // namespace halay
