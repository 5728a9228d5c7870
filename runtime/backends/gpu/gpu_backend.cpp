#include "runtime/backends/gpu/gpu_backend.h"

#include <utility>

#include "runtime/backends/gpu/cuda/choice.h"
#include "runtime/backends/gpu/cuda/host_backend.h"
#include "runtime/backends/gpu/nccl/nccl_backend.h"
#include "runtime/core/log.h"
#include "runtime/transport/allgather.h"
#include "support/text.h"

namespace halay::cuda {
namespace {

// Chooses between NCCL and the host, and gives NCCL each batch when its turn has come.
class GpuBackend final : public Backend {
 public:
  GpuBackend(SharedGpuState& shared, const Group& group, const Tree& tree, Channel members,
             std::unique_ptr<Backend> on_host)
      : shared_(shared),
        set_(group.id),
        tree_(tree),
        members_(std::move(members)),
        on_host_(std::move(on_host)) {}
  GpuBackend(const GpuBackend&) = delete;
  GpuBackend& operator=(const GpuBackend&) = delete;
  ~GpuBackend() override {
    if (chosen_) shared_.device->try_select();
  }

  std::string_view name() const override { return chosen_ ? chosen_->name() : ""; }

  void start(Batch& batch) override {
    if (selected_ == Selected::Host) {
      chosen_->start(batch);
      return;
    }
    waiting_.push_back(&batch);
    shared_.turns.push_back(set_);
  }

  bool progress() override {
    shared_.device->select();
    const IgnoreCaptures ignore_captures;
    if (selected_ == Selected::None) {
      if (!exchange_gpus()) return false;
      choose_backend();
      return true;
    }
    bool moved = false;
    while (take_turn()) moved = true;
    if (chosen_) moved |= chosen_->progress();
    while (!launching_.empty() && launching_.front()->state != Batch::State::Running) {
      shared_.last = std::static_pointer_cast<Event>(launching_.front()->done);
      --shared_.launching;
      launching_.pop_front();
    }
    return moved;
  }

  bool needs_polling() const override {
    return !waiting_.empty() || (chosen_ && chosen_->needs_polling());
  }

  bool abandon() override {
    if (!chosen_) return true;
    shared_.device->try_select();
    const IgnoreCaptures ignore_captures;
    if (!let_go_) let_go_ = chosen_->abandon() && shared_.scratch->drain();
    return *let_go_;
  }

 private:
  enum class Selected { None, Nccl, Host };

  bool exchange_gpus() {
    if (!gpus_) {
      const GpuInfo own{shared_.device->uuid(), shared_.device->index(), count_gpus(),
                        nccl_version()};
      gpus_.emplace(members_, std::string(reinterpret_cast<const char*>(&own), sizeof(own)));
    }
    return gpus_->progress();
  }

  void choose_backend() {
    std::vector<GpuInfo> gpus;
    for (const std::string& bytes : gpus_->result()) {
      bytes.copy(reinterpret_cast<char*>(&gpus.emplace_back()), sizeof(GpuInfo));
    }
    const Settings& settings = shared_.settings;
    const Choice choice = choose(gpus, tree_, settings.gpu_operations);
    const char* name = choice.nccl ? "nccl" : "host";
    shared_.backend_name = name;
    if (members_.rank() == 0) {
      const std::string where =
          set_ == 0 ? "" : concat("in process set ", set_, ", counting its members from 0: ");
      if (!choice.warning.empty())
        log(settings.log_level, LogLevel::Warning, where + choice.warning);
      log(settings.log_level, LogLevel::Info, concat(where, "GPU back end: ", name));
    }
    selected_ = choice.nccl ? Selected::Nccl : Selected::Host;
    if (choice.nccl) return;
    chosen_ = make_host_backend(*on_host_, shared_.device);
    for (Batch* batch : std::exchange(waiting_, {})) chosen_->start(*batch);
    std::erase(shared_.turns, set_);
  }

  bool take_turn() {
    if (waiting_.empty() || shared_.turns.front() != set_) return false;
    Batch& batch = *waiting_.front();
    if (shared_.last_set != set_) {
      // Setting NCCL up may wait for the device, so no kernel of another set may be running then.
      if (shared_.launching > 0 || (!chosen_ && shared_.last && !shared_.last->has_passed())) {
        return false;
      }
      if (shared_.last) batch.ready.push_back(shared_.last);
      shared_.last_set = set_;
    }
    if (!chosen_) {
      chosen_ = make_nccl_backend(members_, shared_.device, shared_.scratch, shared_.wake);
    }
    chosen_->start(batch);
    launching_.push_back(&batch);
    ++shared_.launching;
    waiting_.pop_front();
    shared_.turns.pop_front();
    return true;
  }

  SharedGpuState& shared_;
  int set_;
  const Tree& tree_;
  Channel members_;
  std::unique_ptr<Backend> on_host_;

  std::optional<Allgather> gpus_;
  Selected selected_ = Selected::None;
  std::deque<Batch*> waiting_;    // For the choice, or for their turn.
  std::deque<Batch*> launching_;  // NCCL has them, and they are still Running.
  std::unique_ptr<Backend> chosen_;
  std::optional<bool> let_go_;  // What abandon() found.
};

}  // namespace

std::unique_ptr<Backend> make_gpu_backend(SharedGpuState& shared, const Group& group,
                                          const Tree& tree, Channel members,
                                          std::unique_ptr<Backend> on_host) {
  return std::make_unique<GpuBackend>(shared, group, tree, std::move(members), std::move(on_host));
}

}  // namespace halay::cuda
