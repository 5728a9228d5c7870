#include "launcher/job/relay.h"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "launcher/base/failure.h"

namespace halay::launcher {
namespace {

constexpr std::size_t kMostQueued = std::size_t{1} << 20, kMostWhileSaving = std::size_t{64} << 20;

bool streams_are_one_file() {
  struct stat out{}, err{};
  return fstat(STDOUT_FILENO, &out) == 0 && fstat(STDERR_FILENO, &err) == 0 &&
         out.st_dev == err.st_dev && out.st_ino == err.st_ino;
}

// A read from the terminal would then stop this process.
bool is_in_background() {
  const pid_t foreground = tcgetpgrp(STDIN_FILENO);
  return foreground >= 0 && foreground != getpgrp();
}

}  // namespace

long Relay::window_for(std::size_t ranks) {
  return std::clamp((8L << 20) / static_cast<long>(ranks), 16L << 10, 1L << 20);
}

Relay::Relay(const Plan& plan, Hub& hub, bool has_caller)
    : hub_(hub),
      files_(plan.output.folder, static_cast<int>(plan.host_of_rank.size())),
      console_(plan.output, streams_are_one_file(),
               [this](Stream stream, std::string_view bytes) { writer_.write(stream, bytes); }),
      window_(window_for(plan.host_of_rank.size())),
      has_input_(!plan.spawner_takes_input && !has_caller) {}

void Relay::watch(Poller& poller) {
  poller.watch(writer_.progress().get());
  if (has_input_ && input_credit_ > 0 && !is_in_background()) poller.watch(STDIN_FILENO);
}

void Relay::take(const Hub::Arrival& arrival, Duration now) {
  const auto& [rank, message] = arrival;
  if (message.kind == Message::Kind::Words) {
    if (rank != 0) return;
    const StringList words = message.words();
    if (words[0] == "started") input_credit_ = window_;
    if (words[0] == "credit") input_credit_ += whole_number(words[1]).value_or(0);
    if (words[0] == "ended" || words[0] == "gone") has_input_ = false;
    return;
  }
  if (message.kind != Message::Kind::Out && message.kind != Message::Kind::Err) return;
  const Chunk chunk{rank, message.kind == Message::Kind::Out ? Stream::Out : Stream::Err,
                    message.bytes};
  console_.take(chunk, now);
  if (const auto warning = files_.take(console_.rank_of(rank), chunk.stream, chunk.bytes))
    console_.interject("halayrun: " + *warning + '\n');
  owed_[rank] += std::ssize(message.bytes);
}

void Relay::advance(const Poller& poller, bool are_saving) {
  if (poller.is_ready(writer_.progress().get())) writer_.progress().read_some();
  if (has_input_ && poller.is_ready(STDIN_FILENO)) read_input();
  if (writer_.queued() > (are_saving ? kMostWhileSaving : kMostQueued)) return;
  std::erase_if(owed_, [&](const auto& debt) {
    if (debt.second < window_ / 4) return false;
    hub_.send(debt.first, Message::of({"credit", std::to_string(debt.second)}));
    return true;
  });
}

void Relay::forget(int rank) {
  console_.forget(rank);
  owed_.erase(rank);
  if (rank == 0) has_input_ = false;
}

std::optional<std::string> Relay::explain_lost_output() const {
  if (writer_.error() == 0) return std::nullopt;
  return "some of the output could not be written: " +
         std::generic_category().message(writer_.error());
}

void Relay::read_input() {
  std::array<char, std::size_t{64} << 10> buffer;
  const ssize_t count = read(STDIN_FILENO, buffer.data(), buffer.size());
  if (count < 0 && (errno == EAGAIN || errno == EINTR)) return;
  // nohup leaves an input that cannot be read.
  if (count < 0 && errno != EBADF)
    console_.interject("halayrun: cannot read the standard input: " + system_reason() + '\n');
  const auto length = static_cast<std::size_t>(std::max<ssize_t>(count, 0));
  hub_.send(0, {Message::Kind::In, std::string(buffer.data(), length)});
  input_credit_ -= static_cast<long>(length);
  has_input_ = count > 0;
}

}  // namespace halay::launcher
