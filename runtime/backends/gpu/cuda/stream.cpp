#include "runtime/backends/gpu/cuda/stream.h"

#include <halay/rounds.h>

#include <thread>
#include <utility>

#include "support/backoff.h"

namespace halay::cuda {
namespace {

constexpr std::string_view kWaitForData = "WAIT_FOR_DATA";

}  // namespace

Stream::Stream(std::shared_ptr<Device> device)
    : device_(std::move(device)), uuid_(format_uuid(device_->uuid())) {
  int lowest = 0, highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
  check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
        "cudaStreamCreateWithPriority");
}

void Stream::begin(Batch& batch) {
  note(batch, {});
  for (const std::shared_ptr<Fence>& ready : batch.ready) ready->order(stream_);
  batch.ready.clear();
  note(batch, kWaitForData);
}

void Stream::note(Batch& batch, std::string_view phase) {
  if (batch.recorder == nullptr) return;
  const Clock::time_point now = Clock::now();
  notes_.push_back({&batch, phase, now, device_->record(stream_, Timing::On)});
}

void Stream::end(Batch& batch) {
  ordered_.push_back({&batch, device_->record(stream_), notes_recorded_ + notes_.size()});
  batch.done = ordered_.back().done;
  batch.state = Batch::State::Ordered;
}

std::size_t Stream::count_passed() const {
  std::size_t count = 0;
  while (count < ordered_.size() && ordered_[count].done->has_passed()) ++count;
  return count;
}

void Stream::finish(std::size_t count) {
  if (count == 0) return;
  record_phases(ordered_[count - 1].notes_before - notes_recorded_);
  for (; count > 0; --count) {
    ordered_.front().batch->state = Batch::State::Finished;
    ordered_.pop_front();
  }
}

void Stream::record_phases(std::size_t count) {
  if (count == 0) return;
  readings_.clear();
  for (std::size_t i = 0; i < count; ++i) {
    const Note& note = notes_[i];
    readings_.push_back({note.queued, last_event_ ? note.event->since(*last_event_) : Duration{0}});
    last_event_ = note.event;
  }
  clock_.place(readings_, Clock::now());

  for (const DeviceClock::Reading& reading : readings_) {
    const Note& note = notes_.front();
    const Clock::time_point begin = std::exchange(last_time_, reading.passed);
    if (!note.phase.empty()) {
      note.batch->recorder->device_work({note.phase, begin, reading.passed}, note.batch->id,
                                        device_->index(), uuid_);
    }
    if (note.phase == kWaitForData) note.batch->started = reading.passed;
    note.batch->ended = reading.passed;
    notes_.pop_front();
    ++notes_recorded_;
  }
}

// The stream waits for the application's streams, which may never go on.
Duration patience_with_queued_work() {
  return elastic::is_elastic_job() ? std::chrono::minutes(1) : kPatience;
}

bool drain(cudaStream_t stream) {
  const Clock::time_point start = Clock::now();
  while (cudaStreamQuery(stream) == cudaErrorNotReady) {
    if (Clock::now() - start > patience_with_queued_work()) return false;
    std::this_thread::sleep_for(polling_interval(Clock::now() - start));
  }
  return true;
}

}  // namespace halay::cuda
