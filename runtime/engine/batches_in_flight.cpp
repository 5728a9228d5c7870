#include "runtime/engine/batches_in_flight.h"

namespace halay {

void BatchesInFlight::start(const BackendSet& fabric, Batch batch, std::vector<Share> shares) {
  const DeviceKind device = shares.front().operation->signature.device;
  Backend& backend = fabric.route(batch, device);
  auto route = std::ranges::find(routes_, &backend, &Route::backend);
  if (route == routes_.end()) route = routes_.insert(route, {&fabric, &backend});
  Flight& flight = route->flights.emplace_back(Flight{std::move(batch), std::move(shares)});
  flight.batch.id = ++batches_;
  if (device == DeviceKind::Cuda) {
    // A group's later batches follow this one on the device.
    for (const Share& share : flight.shares) {
      std::ranges::move(share.operation->ready, std::back_inserter(flight.batch.ready));
      share.operation->ready.clear();
    }
  }
  tracer_.start(flight.batch, flight.shares);
  backend.start(flight.batch);
}

bool BatchesInFlight::advance(Operations& completed, Operations& finished) {
  bool moved = false;
  for (Route& route : routes_)
    moved |= !route.flights.empty() && advance(route, completed, finished);
  return moved;
}

bool BatchesInFlight::advance(Route& route, Operations& completed, Operations& finished) {
  const bool moved = route.backend->progress();
  for (; route.completed < route.flights.size(); ++route.completed) {
    const auto& [batch, shares] = route.flights[route.completed];
    if (batch.state == Batch::State::Running) break;
    for (const auto& [operation, index, grouped] : shares) {
      if (grouped && --operation->incomplete > 0) continue;
      if (batch.done) operation->done = batch.done;
      completed.push_back(operation);
    }
  }
  while (route.completed > 0 && route.flights.front().batch.state == Batch::State::Finished) {
    const auto& [batch, shares] = route.flights.front();
    tracer_.finish(batch, route.backend->name(), shares);
    for (const auto& [operation, index, grouped] : shares) {
      if (!grouped || --operation->unretired == 0) finished.push_back(operation);
    }
    route.flights.pop_front();
    --route.completed;
  }
  return moved;
}

bool BatchesInFlight::needs_polling() const {
  return std::ranges::any_of(routes_, [](const Route& r) { return r.backend->needs_polling(); });
}

bool BatchesInFlight::is_in_lockstep() const {
  return std::ranges::any_of(routes_, [](const Route& route) {
    return !route.flights.empty() && route.fabric->is_lockstep(*route.backend);
  });
}

bool BatchesInFlight::is_busy(const BackendSet& fabric) const {
  return std::ranges::any_of(routes_, [&](const Route& route) {
    return route.fabric == &fabric && !route.flights.empty();
  });
}

void BatchesInFlight::forget(const BackendSet& fabric) {
  std::erase_if(routes_, [&](const Route& route) { return route.fabric == &fabric; });
}

BatchesInFlight::Wreck BatchesInFlight::abandon() {
  Wreck wreck;
  for (Route& route : routes_) {
    const bool let_go = route.backend->abandon();
    wreck.had_batches |= !route.flights.empty();
    for (std::size_t i = 0; i < route.flights.size(); ++i) {
      for (const auto& [operation, index, grouped] : std::exchange(route.flights[i].shares, {})) {
        if (!let_go) wreck.stuck.push_back(operation);
        const bool is_complete = grouped ? operation->incomplete == 0 : i < route.completed;
        if (is_complete && (!grouped || --operation->unretired == 0)) {
          wreck.spoiled.push_back(operation);
        }
      }
    }
  }
  return wreck;
}

}  // namespace halay
