#include "launcher/job/caller_link.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "support/text.h"

namespace halay::launcher {

CallerLink::CallerLink(Hub& hub, int ranks, long window)
    : hub_(hub),
      socket_(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)),
      caller_(getppid()),
      window_(window),
      ranks_(ranks) {
  socket_.stop_blocking();
}

void CallerLink::watch(Poller& poller) const {
  if (have_all_room()) poller.watch(socket_.get());
  if (!unsent_.empty()) poller.watch(socket_.get(), POLLOUT);
}

void CallerLink::take(const Hub::Arrival& arrival) {
  const auto& [number, message] = arrival;
  Rank& rank = ranks_[number];
  const StringList words = message.words();
  if (message.kind == Message::Kind::Answer) {
    unsent_.push_back(concat("answer ", number, ' ', message.bytes.size(), '\n') + message.bytes);
    rank.has_answered = true;
    rank.owed += std::ssize(message.bytes);
  } else if (words[0] == "started") {
    rank.credit = window_;
  } else if (words[0] == "credit") {
    rank.credit += whole_number(words[1]).value_or(0);
  } else if (words[0] == "ended") {
    rank.has_ended = true;
    const bool has_raised = rank.has_answered && whole_number(words[1]) == W_EXITCODE(1, 0);
    if (has_raised && !has_trouble_) knows_cause_ = true;
    unsent_.push_back(concat("ended ", number, ' ', words[1], ' ', words[2], '\n'));
  } else if (words[0] == "gone") {
    rank.has_ended = true;
  }
}

void CallerLink::take_trouble() {
  if (!std::exchange(has_trouble_, true)) unsent_.emplace_back("trouble\n");
}

void CallerLink::advance() {
  if (have_all_room()) read_from_caller();
  write_to_caller();
  if (!unsent_.empty()) return;
  for (int number = 0; number < std::ssize(ranks_); ++number) {
    long& owed = ranks_[number].owed;
    if (owed >= window_ / 4)
      hub_.send(number, Message::of({"credit", std::to_string(std::exchange(owed, 0))}));
  }
}

// A fork of the caller may keep the socket open after the caller's death.
bool CallerLink::is_gone() const {
  return !socket_ || getppid() != caller_;
}

bool CallerLink::have_all_room() const {
  return std::ranges::all_of(ranks_,
                             [](const Rank& rank) { return rank.credit > 0 || rank.has_ended; });
}

void CallerLink::read_from_caller() {
  const Message message{Message::Kind::In, socket_.read_some()};
  if (message.bytes.empty()) return;
  for (int number = 0; number < std::ssize(ranks_); ++number) {
    if (ranks_[number].has_ended) continue;
    hub_.send(number, message);
    ranks_[number].credit -= std::ssize(message.bytes);
  }
}

void CallerLink::write_to_caller() {
  while (has_unsent()) {
    std::string& next = unsent_.front();
    const ssize_t count = send(socket_.get(), next.data(), next.size(), MSG_NOSIGNAL);
    if (count >= 0) {
      next.erase(0, count);
      if (next.empty()) unsent_.pop_front();
    } else if (errno == EAGAIN || errno == EINTR) {
      return;
    } else {
      socket_ = Descriptor();
    }
  }
  unsent_.clear();
}

}  // namespace halay::launcher
