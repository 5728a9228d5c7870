#pragma once

#include <atomic>
#include <memory>

#include "runtime/transport/transport.h"

namespace halay {

/// The transport of one round of an elastic job. Its checks and its sleep throw as soon as halayrun
/// says that the round has failed, so no wait outlasts the round. It never waits for such news.
class RoundTransport final : public Transport {
 public:
  RoundTransport(std::shared_ptr<Transport> plain, int round)
      : plain_(std::move(plain)), round_(round) {}

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    return plain_->send(peer, tag, message);
  }

  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    return plain_->receive(peer, tag, room);
  }

  bool test(Transfer& transfer) override { return plain_->test(transfer); }

  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override {
    plain_->cancel(transfer, owner);
  }

  void check_among(std::span<const int> ranks) override;
  void sleep(Duration limit) override;
  void abort() noexcept override;

  bool was_aborted() const { return was_aborted_; }

  /// After the round: passes on what other ranks may still be waiting for.
  void linger() { plain_->sleep(Duration(0)); }

 private:
  const std::shared_ptr<Transport> plain_;
  const int round_;
  std::atomic<bool> was_aborted_ = false;
};

}  // namespace halay
