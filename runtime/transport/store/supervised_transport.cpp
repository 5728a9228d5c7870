#include "runtime/transport/store/supervised_transport.h"

#include <halay/error.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "runtime/core/supervisor_link.h"

namespace halay {
namespace {

class SupervisedTransport final : public Transport {
 public:
  SupervisedTransport(std::shared_ptr<Transport> plain, void (*on_abort)())
      : plain_(std::move(plain)), on_abort_(on_abort) {}

  Transfer send(int peer, int tag, std::span<const std::byte> message) override {
    return plain_->send(peer, tag, message);
  }

  Transfer receive(int peer, int tag, std::span<std::byte> room) override {
    return plain_->receive(peer, tag, room);
  }

  bool test(Transfer& transfer) override try {
    return plain_->test(transfer);
  } catch (const Error& error) {
    throw explain(error);
  }

  void cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept override {
    plain_->cancel(transfer, owner);
  }

  void check_among(std::span<const int> ranks) override {
    require_live_job();
    try {
      plain_->check_among(ranks);
    } catch (const Error& error) {
      throw explain(error);
    }
  }

  void sleep(Duration limit) override { plain_->sleep(limit); }

  void abort() noexcept override {
    if (!has_aborted_.exchange(true)) {
      tell_launcher("aborted");
      on_abort_();
    }
    plain_->abort();
  }

 private:
  Error explain(const Error& error) {
    if (has_aborted_) return error;
    std::call_once(first_error_, [] { await_cause_of_break(Clock::now()); });
    if (const auto failure = failure_of_job()) return {ErrorCode::Aborted, *failure};
    return error;
  }

  const std::shared_ptr<Transport> plain_;
  void (*const on_abort_)();
  std::atomic<bool> has_aborted_ = false;
  std::once_flag first_error_;
};

}  // namespace

std::shared_ptr<Transport> make_supervised_transport(std::shared_ptr<Transport> plain,
                                                     void (*on_abort)()) {
  return std::make_shared<SupervisedTransport>(std::move(plain), on_abort);
}

}  // namespace halay
