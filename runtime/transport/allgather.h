#pragma once

#include <functional>

#include "runtime/transport/bootstrap.h"
#include "runtime/transport/channel.h"

namespace halay {

/// Brings every rank of a channel the bytes of all, without blocking. It is Bruck's algorithm, so a
/// rank talks to about 2 log N others. Each rank must run a channel's allgathers one after another.
class Allgather {
 public:
  /// `channel` must outlive it.
  Allgather(const Channel& channel, std::string bytes);

  /// True once the result is there.
  bool progress();

  /// By rank.
  const std::vector<std::string>& result() const { return blocks_; }

 private:
  // A round sends a length and then the bytes, since their receiver has to make room first.
  enum class Stage { Start, Length, Bytes, Done };

  struct Buffers {
    std::uint64_t sent_length = 0, received_length = 0;
    std::string sent, received;
  };

  void start_round();
  int source() const;

  const Channel& channel_;
  std::vector<std::string> blocks_;  // Until the end: this rank's, and those of the ranks after it.
  Stage stage_ = Stage::Start;
  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
  TransferList sends_, receives_;
};

/// A Bootstrap that needs only messages, and so only the channel's own ranks.
class ChannelBootstrap final : public Bootstrap {
 public:
  /// `settings` limit its waits. `while_waiting` runs again and again during an allgather, and may
  /// throw to end it.
  ChannelBootstrap(Channel channel, const Settings& settings, std::function<void()> while_waiting)
      : channel_(std::move(channel)), while_waiting_(std::move(while_waiting)) {
    limit_waits(settings);
  }

  int rank() const override { return channel_.rank(); }
  int size() const override { return channel_.size(); }
  std::vector<std::string> allgather(const std::string& bytes, Clock::time_point deadline) override;

  /// See Channel::among().
  ChannelBootstrap among(const std::vector<int>& ranks) const {
    ChannelBootstrap part = *this;
    part.channel_ = channel_.among(ranks);
    return part;
  }

 private:
  Channel channel_;
  std::function<void()> while_waiting_;
};

}  // namespace halay
