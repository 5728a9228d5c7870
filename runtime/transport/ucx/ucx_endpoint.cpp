#include "runtime/transport/ucx/ucx_endpoint.h"

#include <halay/error.h>

#include <iterator>
#include <limits>
#include <set>

#include "runtime/core/resources.h"
#include "runtime/core/wire.h"
#include "runtime/transport/ucx/own_files.h"
#include "runtime/transport/ucx/ucx_transport.h"
#include "support/text.h"

namespace halay::ucx {
namespace {

constexpr int kGreetingTag = std::numeric_limits<int>::max();  // Above those of channels.

// Waits for them all. It leaves them unfinished if it throws, so they must have no buffers.
void await_transfers(UcxTransport& transport, std::vector<Transfer> transfers, StartWait& wait) {
  const auto is_over = [&](Transfer& transfer) {
    try {
      return transport.test(transfer);
    } catch (const Error& error) {
      throw Error(ErrorCode::Aborted,
                  concat("the ranks cannot connect: ", error.reason(), '.', kNewLine,
                         "If that rank still runs, check the firewall, and name a network that all "
                         "hosts share, as in UCX_NET_DEVICES=eth0."));
    }
  };
  const auto awaited = [&] {
    std::set<int> ranks;
    for (const Transfer& transfer : transfers) ranks.insert(transfer.peer);
    return concat("a connection to ", format_ranks({ranks.begin(), ranks.end()}),
                  " (UCX_NET_DEVICES chooses the network)");
  };
  wait.until(
      [&] {
        std::erase_if(transfers, is_over);
        return transfers.empty();
      },
      awaited, [&](Duration limit) { transport.sleep(limit); });
}

// UCX connects at the first message, and notices a peer's loss only on a connection. The second
// greeting says that its sender has made all of its own.
void connect_all(UcxTransport& transport, int size, StartWait& wait) {
  wait.leave_at_most(
      std::chrono::minutes(2));  // All ranks are there, so only the network can fail.
  for (const bool flushes : {true, false}) {
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; ++peer) {
      transfers.push_back(transport.send(peer, kGreetingTag, {}));
      transfers.push_back(transport.receive(peer, kGreetingTag, {}));
      if (flushes) transfers.push_back(transport.flush(peer));
    }
    await_transfers(transport, std::move(transfers), wait);
  }
}

class UcxEndpoint final : public Endpoint {
 public:
  UcxEndpoint(int size, bool is_one_machine)
      : worker_(std::make_unique<Worker>(size, is_one_machine)), ports_(before_.seal_new_files()) {}

  // The second is for other hosts. UCX may take a network namespace for a part of this one.
  std::string address() const override {
    return Writer().put(worker_->address(false), worker_->address(true), ports_).take();
  }

  std::shared_ptr<Transport> connect(int rank, const std::vector<Peer>& peers,
                                     StartWait& wait) override {
    std::vector<std::string> addresses;
    std::vector<int> peer_ports;
    for (const Peer& peer : peers) {
      std::string near, far;
      std::vector<int> ports;
      Reader(peer.address).fill(near, far, ports);
      addresses.push_back(peer.is_near ? near : far);
      peer_ports.insert(peer_ports.end(), ports.begin(), ports.end());
    }
    auto transport =
        std::make_shared<UcxTransport>(std::move(worker_), rank, addresses, hosts_of(peers));
    try {
      connect_all(*transport, static_cast<int>(peers.size()), wait);
    } catch (...) {
      transport->abort();
      throw;
    }
    before_.seal_new_connections(ports_, peer_ports);
    return transport;
  }

 private:
  const FileSnapshot before_;
  std::unique_ptr<Worker> worker_;
  const std::vector<int> ports_;  // On which UCX listens.
};

}  // namespace

std::unique_ptr<Endpoint> open_endpoint(int size, bool is_one_machine) {
  if (const auto problem = lack_of_descriptors(2 * size + 32))
    throw Error(ErrorCode::Aborted, *problem);
  return std::make_unique<UcxEndpoint>(size, is_one_machine);
}

}  // namespace halay::ucx
