#include "launcher/elastic/loop/daemons.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "launcher/spawn/direct/daemon.h"
#include "launcher/spawn/direct/daemon_start.h"
#include "launcher/spawn/direct/rank_variables.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

using namespace std::chrono_literals;

// A daemon that has not reported a kill by then is out of reach, and would swallow further orders.
constexpr Duration kTimeToKill = 2s;

constexpr int kChecksAtOnce = 128;

// On a thread that nobody waits for, since a name server may take many seconds.
std::future<bool> look_up(const std::string& host) {
  std::packaged_task<bool()> task([host] { return resolves_to_this_host(host); });
  std::future<bool> answer = task.get_future();
  if (is_this_host(host) || parse_address(host)) {
    task();
  } else {
    std::thread(std::move(task)).detach();
  }
  return answer;
}

Loss loss_of_supervisor(int code) {
  Loss loss{Loss::Kind::Error, std::max(code, 1),
            concat("could not start: its supervisor has ended with code ", code)};
  if (code == 128 + SIGKILL) loss.kind = Loss::Kind::Kill;
  if (code == 128 + SIGTERM) loss.kind = Loss::Kind::Sigterm;
  return loss;
}

}  // namespace

void Daemons::start(const Actions::Start& worker) {
  auto daemon = std::ranges::find(daemons_, worker.slot.host, &Daemon::host);
  if (daemon == daemons_.end())
    daemon = daemons_.insert(daemons_.end(), {worker.slot.host, look_up(worker.slot.host)});
  daemon->workers.emplace(worker.number, worker);
}

void Daemons::kill(int number) {
  for (Daemon& daemon : daemons_) {
    if (daemon.workers.erase(number) == 0 || daemon.ordered.erase(number) == 0) continue;
    daemon.process->send(concat("kill ", number));
    daemon.killed.emplace(number, Clock::now());
  }
}

void Daemons::watch(Poller& poller) const {
  poller.watch(listener_.socket.get());
  for (const Daemon& daemon : daemons_) {
    if (daemon.check) daemon.check->watch(poller);
    if (daemon.process) daemon.process->watch(poller);
  }
}

Daemons::News Daemons::advance() {
  News news;
  std::vector<Actions::Start> again;
  const auto for_each_daemon = [&](const auto& goes_on) {
    for (auto daemon = daemons_.begin(); daemon != daemons_.end();) {
      bool stays = false;
      try {
        stays = goes_on(*daemon);
      } catch (const Failure& failure) {
        const Loss loss{Loss::Kind::Unreachable, failure.code,
                        concat("could not start: ", failure.what())};
        for (const auto& [number, worker] : daemon->workers)
          news.unstarted.emplace_back(number, loss);
      }
      daemon = stays ? std::next(daemon) : daemons_.erase(daemon);
    }
  };
  while (listener_.socket && accept_from(listener_)) {
  }
  for_each_daemon([&](Daemon& daemon) {
    if (daemon.workers.empty() && !daemon.variables) return false;
    if (!daemon.network) check_host(daemon);
    return true;
  });
  // The first hosts choose their network together. A later one waits for no other.
  const bool are_all_checked = std::ranges::all_of(
      daemons_, [](const Daemon& daemon) { return daemon.network.has_value(); });
  if (are_all_checked) listener_ = {Descriptor(), ""};
  for_each_daemon([&](Daemon& daemon) {
    if (!daemon.network || !(are_all_checked || has_started_any_)) return true;
    if (!daemon.variables) choose_network(daemon, news);
    send_orders(daemon);
    return listen(daemon, news, again);
  });
  has_started_any_ |= are_all_checked && !daemons_.empty();
  for (const Actions::Start& worker : again) start(worker);
  return news;
}

void Daemons::check_host(Daemon& daemon) {
  if (!daemon.check) {
    const auto checks =
        std::ranges::count_if(daemons_, [](const Daemon& other) { return other.check != nullptr; });
    if (checks >= kChecksAtOnce || daemon.is_this_host.wait_for(0s) != std::future_status::ready)
      return;
    if (daemon.is_this_host.get()) {
      daemon.process = start_local_daemon(daemon.host);
      daemon.network = {daemon.host, own_interfaces(), /*is_launcher=*/true};
      return;
    }
    find_program(setup_.login.shell.front());
    if (!listener_.socket) listener_ = listen_on_network();
    daemon.check = std::make_unique<HostCheck>(daemon.host, setup_.login, listener_,
                                               setup_.config.start_timeout);
  }
  daemon.network = daemon.check->advance();
  if (daemon.network) daemon.process = std::exchange(daemon.check, nullptr)->take_daemon();
}

void Daemons::choose_network(Daemon& daemon, News& news) {
  std::vector<HostNetwork> hosts{*daemon.network};
  for (const Daemon& other : daemons_) {
    if (&other == &daemon || !other.network || (has_started_any_ && !other.variables)) continue;
    // This host may be listed under several names.
    if (!other.network->is_launcher || std::ranges::none_of(hosts, &HostNetwork::is_launcher))
      hosts.push_back(*other.network);
  }
  SupervisorConfig config = setup_.config;
  if (!std::ranges::all_of(hosts, &HostNetwork::is_launcher)) {
    config.network = agree_on_network(hosts, setup_.interfaces, /*for_ucx=*/true);
    if (setup_.verbose && std::exchange(last_network_, config.network) != config.network)
      news.text += concat("halayrun: the hosts talk on ", join(config.network, ", "), '\n');
  } else if (!config.ticket.port.empty()) {
    config.network = setup_.interfaces;  // Other hosts may follow.
  }
  daemon.variables =
      variables_for_daemon(config, !daemon.network->is_launcher && !setup_.login.is_srun);
}

void Daemons::send_orders(Daemon& daemon) const {
  if (daemon.ordered.size() == daemon.workers.size()) return;
  HostOrder order{setup_.supervisor, *daemon.variables, {}};
  for (const auto& [number, worker] : daemon.workers) {
    if (!daemon.ordered.insert(number).second) continue;
    const RankPlace place{.job = setup_.config.ticket.job,
                          .host = daemon.host,
                          .rank = worker.place.rank,
                          .size = worker.place.size,
                          .local_rank = worker.slot.index,
                          .local_size = worker.slot.sharers,
                          .cross_rank = worker.place.cross_rank,
                          .cross_size = worker.place.cross_size};
    StringList variables = place.variables();
    variables.push_back(concat(elastic::kWorkerVariable, '=', number));
    order.ranks.push_back({number, variables});
  }
  daemon.process->send(order.write());
}

// Returns whether the daemon is of further use. Supervisors that run do not need it.
bool Daemons::listen(Daemon& daemon, News& news, std::vector<Actions::Start>& again) const {
  const std::optional<int> code = daemon.process->advance();
  for (const std::string& line : daemon.process->take_lines()) {
    const SpawnerMessage message = read_daemons_line(daemon.host, line);
    news.text += message.text;
    if (message.was_terminated) news.terminated.push_back(daemon.host);
    if (!message.exited) continue;
    const int number = message.exited->rank;
    daemon.workers.erase(number);
    daemon.ordered.erase(number);
    daemon.killed.erase(number);
    news.unstarted.emplace_back(number, loss_of_supervisor(message.exited->code));
  }
  if (code == 0) {
    // Its last supervisor has ended before these orders have arrived.
    for (const auto& [number, worker] : daemon.workers) again.push_back(worker);
    return false;
  }
  const bool is_deaf = std::ranges::any_of(
      daemon.killed, [](const auto& entry) { return Clock::now() - entry.second > kTimeToKill; });
  if (code || is_deaf) throw Failure(EXIT_FAILURE, "halayrun has lost its daemon there");
  return true;
}

}  // namespace halay::launcher
