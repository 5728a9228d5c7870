#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "runtime/transport/descriptors.h"
#include "runtime/transport/lost_peers.h"
#include "runtime/transport/transport.h"
#include "runtime/transport/ucx/worker.h"

namespace halay::ucx {

/// UCP's tagged messages, with an endpoint for each rank.
class UcxTransport final : public Transport {
 public:
  /// Begins to connect. `addresses` and `hosts` are by rank.
  UcxTransport(std::unique_ptr<Worker> worker, int rank, const std::vector<std::string>& addresses,
               std::vector<std::string> hosts);
  UcxTransport(const UcxTransport&) = delete;
  UcxTransport& operator=(const UcxTransport&) = delete;

  /// Unless it was aborted, it first waits for a while until the peers have what was sent.
  ~UcxTransport() override;

  Transfer send(int peer, int tag, std::span<const std::byte> message) override;
  Transfer receive(int peer, int tag, std::span<std::byte> room) override;
  bool test(Transfer& transfer) override;
  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override;
  void check_among(std::span<const int> ranks) override;
  void sleep(Duration limit) override;
  void abort() noexcept override;

  /// Like a send, which is complete once the peer has all that was sent to it before.
  Transfer flush(int peer);

 private:
  struct Link {
    ucp_ep_h endpoint = nullptr;    // Null once the peer is lost.
    ucs_status_t failure = UCS_OK;  // Set by UCX, inside its calls.
  };

  struct PendingRequest {
    bool is_receive = false;
    int tag = 0;  // These two are a receive's.
    std::span<std::byte> room{};
    std::shared_ptr<void> owner{};  // Of the buffer, once the transfer is cancelled.
  };

  class Call;

  // The rest needs the lock.
  void open_link(int peer, const std::string& address);
  Transfer track_send(ucs_status_ptr_t request, Transfer transfer);
  Transfer start_receive(int peer, int tag, std::span<std::byte> room);
  bool progress();
  void note_failure(Link& link, ucs_status_t status);
  void close_failed_links();
  void close_link(Link& link);
  void release(void* request);
  void discard_unreceived();
  bool test_send(const Transfer& transfer);
  bool test_receive(Transfer& transfer);

  const Library& ucp_ = library();
  OwnedDescriptor events_;  // A copy of the worker's, which a sleeper may use after an abort.
  std::mutex mutex_;        // Guards the rest, and so the worker.
  std::unique_ptr<Worker> worker_;  // Null after an abort.
  ucp_tag_t own_sender_bits_ = 0;
  std::vector<Link> links_;  // By rank.
  bool has_new_failures_ = false;
  LostPeers lost_;
  std::unordered_map<void*, PendingRequest> requests_;  // All that UCX has given out.
  std::vector<void*> unwatched_;                        // Those of them that nobody will test.
  std::vector<std::shared_ptr<void>> unneeded_owners_;  // To be dropped without the lock.
};

}  // namespace halay::ucx
