#include "runtime/engine/batches_in_flight.h"

namespace halay {

void BatchesInFlight::start(const BackendSet& set, Batch batch, std::vector<OpTensor> tensors) {
  const DeviceKind device = tensors.front().operation->signature.device;
  Backend& backend = set.choose(batch, device);
  auto queue = std::ranges::find(queues_, &backend, &BackendQueue::backend);
  if (queue == queues_.end()) queue = queues_.insert(queue, {&set, &backend});
  Entry& entry = queue->entries.emplace_back(Entry{std::move(batch), std::move(tensors)});
  if (device == DeviceKind::Cuda) {
    // A group's later batches follow this one on the device.
    for (const OpTensor& tensor : entry.tensors) {
      std::ranges::move(tensor.operation->ready, std::back_inserter(entry.batch.ready));
      tensor.operation->ready.clear();
    }
  }
  tracer_.start(entry.batch, entry.tensors);
  backend.start(entry.batch);
}

bool BatchesInFlight::advance(Operations& completed, Operations& finished) {
  bool moved = false;
  for (BackendQueue& queue : queues_) {
    if (!queue.entries.empty()) moved |= advance(queue, completed, finished);
  }
  return moved;
}

bool BatchesInFlight::advance(BackendQueue& queue, Operations& completed, Operations& finished) {
  const bool moved = queue.backend->progress();
  for (; queue.completed < queue.entries.size(); ++queue.completed) {
    const auto& [batch, tensors] = queue.entries[queue.completed];
    if (batch.state == Batch::State::Running) break;
    for (const auto& [operation, index, grouped] : tensors) {
      if (grouped && --operation->incomplete > 0) continue;
      if (batch.done) operation->done = batch.done;
      completed.push_back(operation);
    }
  }
  while (queue.completed > 0 && queue.entries.front().batch.state == Batch::State::Finished) {
    const auto& [batch, tensors] = queue.entries.front();
    tracer_.finish(batch, queue.backend->name(), tensors);
    for (const auto& [operation, index, grouped] : tensors) {
      if (!grouped || --operation->unretired == 0) finished.push_back(operation);
    }
    queue.entries.pop_front();
    --queue.completed;
  }
  return moved;
}

bool BatchesInFlight::needs_polling() const {
  return std::ranges::any_of(queues_,
                             [](const BackendQueue& r) { return r.backend->needs_polling(); });
}

bool BatchesInFlight::is_in_lockstep() const {
  return std::ranges::any_of(queues_, [](const BackendQueue& queue) {
    return !queue.entries.empty() && queue.set->is_lockstep(*queue.backend);
  });
}

bool BatchesInFlight::is_busy(const BackendSet& set) const {
  return std::ranges::any_of(queues_, [&](const BackendQueue& queue) {
    return queue.set == &set && !queue.entries.empty();
  });
}

void BatchesInFlight::forget(const BackendSet& set) {
  std::erase_if(queues_, [&](const BackendQueue& queue) { return queue.set == &set; });
}

BatchesInFlight::Abandoned BatchesInFlight::abandon() {
  Abandoned left;
  for (BackendQueue& queue : queues_) {
    const bool let_go = queue.backend->abandon();
    left.is_device_stuck |= !let_go;
    left.had_batches |= !queue.entries.empty();
    for (std::size_t i = 0; i < queue.entries.size(); ++i) {
      for (const auto& [operation, index, grouped] : std::exchange(queue.entries[i].tensors, {})) {
        if (!let_go) left.stuck.push_back(operation);
        const bool is_complete = grouped ? operation->incomplete == 0 : i < queue.completed;
        if (is_complete && (!grouped || --operation->unretired == 0)) {
          left.spoiled.push_back(operation);
        }
      }
    }
  }
  return left;
}

}  // namespace halay
