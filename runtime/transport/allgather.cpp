#include "runtime/transport/allgather.h"

#include "runtime/core/wire.h"
#include "support/backoff.h"

namespace halay {

Allgather::Allgather(const Channel& channel, std::string bytes)
    : channel_(channel),
      blocks_{std::move(bytes)},
      sends_(channel.transport(), buffers_),
      receives_(channel.transport(), buffers_) {}

int Allgather::source() const {
  return (channel_.rank() + static_cast<int>(blocks_.size())) % channel_.size();
}

void Allgather::start_round() {
  const int size = channel_.size(), known = static_cast<int>(blocks_.size());
  if (known == size) {
    std::ranges::rotate(blocks_, blocks_.end() - channel_.rank());
    stage_ = Stage::Done;
    return;
  }
  Writer out;
  for (int i = 0; i < std::min(known, size - known); ++i) out.put(blocks_[i]);
  buffers_->sent = out.take();
  buffers_->sent_length = buffers_->sent.size();
  const int target = (channel_.rank() + size - known) % size;
  receives_.add(channel_.receive(source(), 0,
                                 std::as_writable_bytes(std::span(&buffers_->received_length, 1))));
  sends_.add(channel_.send(target, 0, std::as_bytes(std::span(&buffers_->sent_length, 1))));
  sends_.add(channel_.send(target, 0, std::as_bytes(std::span(buffers_->sent))));
  stage_ = Stage::Length;
}

bool Allgather::progress() {
  while (stage_ != Stage::Done) {
    if (stage_ == Stage::Start) {
      start_round();
    } else if (stage_ == Stage::Length) {
      if (!receives_.test()) return false;
      buffers_->received.resize(buffers_->received_length);
      receives_.add(
          channel_.receive(source(), 0, std::as_writable_bytes(std::span(buffers_->received))));
      stage_ = Stage::Bytes;
    } else {
      if (!receives_.test() || !sends_.test()) return false;
      for (Reader in(buffers_->received); !in.empty();) blocks_.push_back(in.get<std::string>());
      stage_ = Stage::Start;
    }
  }
  return true;
}

std::vector<std::string> ChannelBootstrap::allgather(const std::string& bytes,
                                                     Clock::time_point deadline) {
  Allgather gather(channel_, bytes);
  const Clock::time_point start = Clock::now();
  while (!gather.progress()) {
    if (while_waiting_) while_waiting_();
    const Clock::time_point now = Clock::now();
    if (now > deadline) throw_setup_timeout();
    channel_.transport().sleep(polling_interval(now - start));
  }
  return gather.result();
}

}  // namespace halay
