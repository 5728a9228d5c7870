#pragma once

#include <deque>

#include "runtime/backends/gpu/cuda/device.h"
#include "runtime/backends/gpu/cuda/device_clock.h"
#include "timeline/record/recorder.h"

namespace halay::cuda {

/// The runtime's one stream on a device, and the batches that are queued on it. The device must be
/// selected for every call, and none waits for it.
class Stream {
 public:
  explicit Stream(std::shared_ptr<Device> device);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }

  /// Makes what follows wait until the batch's buffers are ready.
  void begin(Batch& batch);

  /// For the timeline: what was queued since the last note is this phase of the batch. An empty
  /// name leaves a gap. The name must outlive the batch.
  void note(Batch& batch, std::string_view phase);

  /// All of the batch's work is queued, which makes it Ordered.
  void end(Batch& batch);

  bool has_batches() const { return !ordered_.empty(); }

  /// How many of the Ordered batches the device has passed.
  std::size_t count_passed() const;

  /// Makes that many of them Finished.
  void finish(std::size_t count);

 private:
  struct Ordered {
    Batch* batch;
    std::shared_ptr<Event> done;
    std::uint64_t notes_before;
  };

  struct Note {
    Batch* batch;
    std::string_view phase;
    Clock::time_point queued;
    std::shared_ptr<Event> event;
  };

  void record_phases(std::size_t count);

  std::shared_ptr<Device> device_;
  std::string uuid_;
  cudaStream_t stream_ = nullptr;
  std::deque<Ordered> ordered_;

  std::deque<Note> notes_;
  std::uint64_t notes_recorded_ = 0;
  std::shared_ptr<Event> last_event_;  // Of the last recorded note,
  Clock::time_point last_time_;        // which passed then.
  DeviceClock clock_;
  std::vector<DeviceClock::Reading> readings_;
};

/// After a failure: waits a little for the stream's work. False if some is left, which may then
/// still use its buffers.
bool drain(cudaStream_t stream);

/// How long a rank that has failed waits for work that may be queued behind the program's own.
/// An elastic worker waits longer than kPatience, since it cannot go on if it gives up.
Duration patience_with_queued_work();

}  // namespace halay::cuda
