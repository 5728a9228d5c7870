#include "launcher/supervise/rank_streams.h"

#include <fcntl.h>
#include <termios.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "launcher/base/failure.h"
#include "launcher/base/process.h"
#include "launcher/base/signal_queue.h"
#include "runtime/core/resources.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

// A terminal, as mpirun would give it, so that the program does not hold its lines back.
Pipe make_terminal() {
  Descriptor master(posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  if (!master || unlockpt(master.get()) != 0) return make_pipe();
  Descriptor slave(open(ptsname(master.get()), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios mode{};
  if (!slave || tcgetattr(slave.get(), &mode) != 0) return make_pipe();
  cfmakeraw(&mode);
  tcsetattr(slave.get(), TCSANOW, &mode);
  return {std::move(master), std::move(slave)};
}

// Returns once the copier has left this process's group, which the spawner kills at the end.
void copy_in_background(const Descriptor& from, const Descriptor& to) {
  fcntl(from.get(), F_SETFL, 0);
  Pipe started = make_pipe();
  spawn({find_program("cat")}, /*orphan_signal=*/0, [&] {
    setsid();
    dup2(from.get(), STDIN_FILENO);
    dup2(to.get(), STDOUT_FILENO);
    dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDERR_FILENO);  // A terminal ends with an error.
    block_only(0);
  });
  started.writer = Descriptor();
  while (started.reader) started.reader.read_some();
}

}  // namespace

RankStreams::RankStreams(Uplink& uplink, long window, Input input)
    : uplink_(uplink),
      credit_(window),
      in_{Descriptor(), Descriptor()},
      out_(make_terminal()),
      err_(make_pipe()) {
  if (input == Input::FromHalayrun) {
    in_ = make_pipe();
    in_.writer.stop_blocking();
  } else if (input == Input::FromCaller) {
    in_ = make_socket_pair();
    in_.writer.stop_blocking();
    answer_ = Descriptor(fcntl(in_.writer.get(), F_DUPFD_CLOEXEC, 0));
    if (!answer_) throw Failure(EXIT_FAILURE, "cannot copy a socket: " + system_reason());
  } else if (input == Input::None) {
    in_.reader = Descriptor(open("/dev/null", O_RDONLY | O_CLOEXEC));
  }
  out_.reader.stop_blocking();
  err_.reader.stop_blocking();
}

void RankStreams::attach() const {
  if (in_.reader) dup2(in_.reader.get(), STDIN_FILENO);
  dup2(out_.writer.get(), STDOUT_FILENO);
  dup2(err_.writer.get(), STDERR_FILENO);
}

void RankStreams::close_childs_ends() {
  for (Descriptor* end : {&in_.reader, &out_.writer, &err_.writer}) *end = Descriptor();
}

void RankStreams::watch(Poller& poller) const {
  if (!input_.empty()) poller.watch(in_.writer.get(), POLLOUT);
  if (is_held_back()) return;
  poller.watch(out_.reader.get());
  poller.watch(err_.reader.get());
  poller.watch(answer_.get());
}

std::size_t RankStreams::relay() {
  feed_input();
  if (is_held_back()) return 0;
  std::size_t total = 0;
  for (const auto& [file, kind] : {std::pair{&out_.reader, Message::Kind::Out},
                                   {&err_.reader, Message::Kind::Err},
                                   {&answer_, Message::Kind::Answer}}) {
    const Message message{kind, file->read_some()};
    if (message.bytes.empty() || is_discarding_) continue;
    uplink_.send(message);
    total += message.bytes.size();
  }
  credit_ -= static_cast<long>(total);
  return total;
}

void RankStreams::discard_output() {
  is_discarding_ = true;
  credit_ = 1;
}

std::string RankStreams::divert_to_file() {
  std::string path = std::filesystem::absolute(temporary_folder()) / "halayrun-output-XXXXXX";
  const Descriptor file(mkostemp(path.data(), O_APPEND | O_CLOEXEC));
  if (!file)
    throw Failure(EXIT_FAILURE, concat("cannot create ", quote(path), ": ", system_reason()));
  for (Descriptor* stream : {&out_.reader, &err_.reader}) {
    if (*stream) copy_in_background(std::exchange(*stream, Descriptor()), file);
  }
  return path;
}

void RankStreams::add_input(const std::string& bytes) {
  input_ += bytes;
  is_input_over_ |= bytes.empty();
}

// If the rank has closed its input, no more credit goes back, and halayrun stops reading.
void RankStreams::feed_input() {
  if (in_.writer && !input_.empty()) {
    const ssize_t count = write(in_.writer.get(), input_.data(), input_.size());
    if (count > 0) {
      input_.erase(0, count);
      uplink_.send({"credit", std::to_string(count)});
    } else if (errno != EAGAIN && errno != EINTR) {
      in_.writer = Descriptor();
    }
  }
  if (is_input_over_ && input_.empty()) in_.writer = Descriptor();
}

}  // namespace halay::launcher
