#include "runtime/ipc/mailbox.h"

#include <algorithm>
#include <thread>

#include "support/backoff.h"

namespace halay::mpi {
namespace {

// A frame's first byte is its channel, plus this if the message goes on in the next frame.
constexpr char kContinued = 0x40;

constexpr int kFramesPerCall = 64;

}  // namespace

Mailbox::Mailbox(Communicator comm, std::vector<Doorbell*> doorbells,
                 std::vector<RingConnection> tubes, Deliver deliver)
    : comm_(std::move(comm)),
      doorbells_(std::move(doorbells)),
      tubes_(std::move(tubes)),
      deliver_(std::move(deliver)),
      deliver_from_tube_(
          [receiver = deliver_](int from, std::uint8_t kind, std::string_view bytes) {
            receiver(from, static_cast<Channel>(kind), bytes);
          }),
      distant_(std::ranges::count(doorbells_, nullptr) > 0),
      sent_(comm_.size()),
      inbox_(kFrameBytes, '\0') {}

void Mailbox::send(int to, Channel channel, std::string_view bytes) {
  const auto tube = std::ranges::find(tubes_, to, &RingConnection::peer);
  if (tube != tubes_.end() && channel != Channel::Timeline) {
    return tube->send(static_cast<std::uint8_t>(channel), bytes);
  }
  while (!bytes.empty()) {
    const std::string_view part = bytes.substr(0, kFrameBytes - 1);
    bytes.remove_prefix(part.size());
    const int header = static_cast<int>(channel) | (bytes.empty() ? 0 : kContinued);
    Frame& frame = sends_.emplace_back(Frame{std::string(1, static_cast<char>(header))});
    frame.bytes += part;
    ++sent_[to].frames;
    check(MPI_Isend(frame.bytes.data(), static_cast<int>(frame.bytes.size()), MPI_BYTE, to, 0,
                    comm_.get(), &frame.request),
          "MPI_Isend");
    if (doorbells_[to] != nullptr) ++doorbells_[to]->letters;
  }
  if (doorbells_[to] != nullptr) doorbells_[to]->ring();
  complete_sends();
}

bool Mailbox::progress() {
  bool moved = complete_sends();
  for (RingConnection& tube : tubes_) moved |= tube.progress(deliver_from_tube_);
  for (int frames = 0; frames < kFramesPerCall; ++frames) {
    if (!(distant_ || announced()) || !receive_frame()) break;
    moved = true;
  }
  return moved;
}

bool Mailbox::in_transit() const {
  return !sends_.empty() || announced() ||
         std::ranges::any_of(tubes_, &RingConnection::is_backed_up);
}

bool Mailbox::complete_sends() {
  const std::size_t before = sends_.size();
  while (!sends_.empty() && test({&sends_.front().request, 1})) sends_.pop_front();
  return sends_.size() != before;
}

bool Mailbox::receive_frame() {
  if (receive_ == MPI_REQUEST_NULL) {
    check(
        MPI_Irecv(inbox_.data(), kFrameBytes, MPI_BYTE, MPI_ANY_SOURCE, 0, comm_.get(), &receive_),
        "MPI_Irecv");
  }
  int arrived = 0;
  MPI_Status status;
  check(MPI_Test(&receive_, &arrived, &status), "MPI_Test");
  if (arrived == 0) return false;
  int size = 0;
  check(MPI_Get_count(&status, MPI_BYTE, &size), "MPI_Get_count");
  const int from = status.MPI_SOURCE;
  ++received_;
  if (doorbells_[from] != nullptr) ++near_received_;

  const auto channel = static_cast<Channel>(inbox_[0] & ~kContinued);
  const std::string_view part = std::string_view(inbox_).substr(1, size - 1);
  if ((inbox_[0] & kContinued) != 0) {
    partial_[from] += part;
  } else if (auto start = partial_.extract(from)) {
    deliver_(from, channel, start.mapped() += part);
  } else {
    deliver_(from, channel, part);
  }
  return true;
}

bool Mailbox::close(bool clean, Clock::time_point deadline) {
  if (comm_.size() == 1) return clean;
  for (Tally& tally : sent_) tally.unclean = clean ? 0 : 1;
  MPI_Request counting = MPI_REQUEST_NULL;
  check(MPI_Ireduce_scatter_block(sent_.data(), &expected_, 2, MPI_UINT64_T, MPI_SUM, comm_.get(),
                                  &counting),
        "MPI_Ireduce_scatter_block");
  const Clock::time_point start = Clock::now();
  while (!test({&counting, 1}) || received_ < expected_.frames || !sends_.empty()) {
    if (Clock::now() > deadline) return false;
    if (!progress()) std::this_thread::sleep_for(polling_interval(Clock::now() - start));
  }
  if (receive_ != MPI_REQUEST_NULL) {
    check(MPI_Cancel(&receive_), "MPI_Cancel");
    wait(receive_);
  }
  return expected_.unclean == 0;
}

}  // namespace halay::mpi
