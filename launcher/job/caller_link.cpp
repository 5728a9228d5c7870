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
      is_elastic_(ranks == 0) {
  socket_.stop_blocking();
  for (int rank = 0; rank < ranks; ++rank) add(rank);
}

void CallerLink::take(int worker, const elastic::Assignment& assignment) {
  const auto found = ranks_.find(worker);
  if (found == ranks_.end() || assignment.status != elastic::Assignment::Status::Member) return;
  if (std::exchange(found->second.round, assignment.round) == assignment.round) return;
  unsent_.push_back(concat("member ", worker, ' ', assignment.round, ' ', assignment.rank, ' ',
                           assignment.size, '\n'));
}

void CallerLink::watch(Poller& poller) const {
  if (have_all_room()) poller.watch(socket_.get());
  if (!unsent_.empty()) poller.watch(socket_.get(), POLLOUT);
}

void CallerLink::take(const Hub::Arrival& arrival) {
  const auto& [number, message] = arrival;
  const auto found = ranks_.find(number);
  if (found == ranks_.end()) return;
  Rank& rank = found->second;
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
  if (have_all_room()) received_ += socket_.read_some();
  write_to_ranks();
  write_to_caller();
  if (!unsent_.empty()) return;
  for (auto& [number, rank] : ranks_) {
    if (rank.owed >= window_ / 4)
      hub_.send(number, Message::of({"credit", std::to_string(std::exchange(rank.owed, 0))}));
  }
}

// A fork of the caller may keep the socket open after the caller's death.
bool CallerLink::is_gone() const {
  return !socket_ || getppid() != caller_;
}

bool CallerLink::have_all_room() const {
  return is_elastic_ || std::ranges::all_of(ranks_, [](const auto& entry) {
           return entry.second.credit > 0 || entry.second.has_ended;
         });
}

void CallerLink::write_to_ranks() {
  constexpr std::size_t kPiece = std::size_t{64} << 10;
  const std::size_t end = dropped_ + received_.size();
  std::size_t sent_to_all = end;
  for (auto& [number, rank] : ranks_) {
    if (rank.has_ended) continue;
    while (rank.credit > 0 && rank.sent < end) {
      const Message message{Message::Kind::In, received_.substr(rank.sent - dropped_, kPiece)};
      hub_.send(number, message);
      rank.sent += message.bytes.size();
      rank.credit -= std::ssize(message.bytes);
    }
    sent_to_all = std::min(sent_to_all, rank.sent);
  }
  if (is_elastic_) return;
  received_.erase(0, sent_to_all - dropped_);
  dropped_ = sent_to_all;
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
