#include "runtime/transport/ucx/ucx_transport.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "support/text.h"

namespace halay::ucx {
namespace {

// A Transfer's id is UCX's request, or one of these.
constexpr std::uintptr_t kOverAtOnce = 0, kFailedAtOnce = 1;

void* request_in(const Transfer& transfer) {
  return std::bit_cast<void*>(transfer.id);
}

ucp_tag_t sender_bits(int rank) {
  return static_cast<ucp_tag_t>(rank) << kSenderShift;
}

// Saying where the memory is spares UCX from asking CUDA.
ucp_request_param_t for_host_memory(std::uint32_t flags = 0) {
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE | flags;
  options.memory_type = UCS_MEMORY_TYPE_HOST;
  return options;
}

}  // namespace

// Holds the lock. Freeing a buffer's owner can run anything, so that happens afterwards.
class UcxTransport::Call {
 public:
  explicit Call(UcxTransport& transport) : transport_(transport), lock_(transport.mutex_) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { owners_.swap(transport_.unneeded_owners_); }

 private:
  UcxTransport& transport_;
  std::vector<std::shared_ptr<void>> owners_;
  std::lock_guard<std::mutex> lock_;
};

UcxTransport::UcxTransport(std::unique_ptr<Worker> worker, int rank,
                           const std::vector<std::string>& addresses,
                           std::vector<std::string> hosts)
    : events_(fcntl(worker->descriptor(), F_DUPFD_CLOEXEC, 0)),
      worker_(std::move(worker)),
      own_sender_bits_(sender_bits(rank)),
      links_(addresses.size()),
      lost_(std::move(hosts)) {
  for (int peer = 0; peer < std::ssize(addresses); ++peer) open_link(peer, addresses[peer]);
  close_failed_links();
}

// A socket that is closed while it has unread bytes drops those that it has yet to send.
UcxTransport::~UcxTransport() {
  constexpr Duration kLongestFlush = std::chrono::seconds(10);
  const Clock::time_point deadline = Clock::now() + kLongestFlush;
  std::vector<Transfer> flushes(links_.size());
  for (int peer = 0; peer < std::ssize(links_); ++peer) flushes[peer] = flush(peer);
  for (Transfer& each : flushes) {
    try {
      while (!test(each) && Clock::now() < deadline) sleep(std::chrono::milliseconds(10));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that peer needs nothing more.
    }
  }
  abort();
}

void UcxTransport::open_link(int peer, const std::string& address) {
  ucp_ep_params_t wanted{};
  wanted.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  wanted.address = reinterpret_cast<const ucp_address_t*>(address.data());
  wanted.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  wanted.err_handler.arg = this;
  wanted.err_handler.cb = [](void* self, ucp_ep_h endpoint, ucs_status_t status) {
    auto& transport = *static_cast<UcxTransport*>(self);
    const auto link = std::ranges::find(transport.links_, endpoint, &Link::endpoint);
    if (link != transport.links_.end()) transport.note_failure(*link, status);
  };
  ucp_ep_h endpoint = nullptr;
  const ucs_status_t status = ucp_.ep_create(worker_->get(), &wanted, &endpoint);
  if (status == UCS_OK) {
    links_[peer].endpoint = endpoint;
  } else {
    note_failure(links_[peer], status);
  }
}

void UcxTransport::note_failure(Link& link, ucs_status_t status) {
  if (link.failure != UCS_OK) return;
  link.failure = status;
  has_new_failures_ = true;
}

void UcxTransport::close_failed_links() {
  if (!std::exchange(has_new_failures_, false)) return;
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    Link& link = links_[peer];
    if (link.failure == UCS_OK || lost_.contains(peer)) continue;
    lost_.note(peer, concat("is lost (UCX: ", ucp_.status_string(link.failure), ')'));
    close_link(link);
  }
}

void UcxTransport::close_link(Link& link) {
  if (link.endpoint == nullptr) return;
  ucp_request_param_t options{};
  options.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  options.flags = UCP_EP_CLOSE_FLAG_FORCE;
  void* const request = ucp_.ep_close_nbx(std::exchange(link.endpoint, nullptr), &options);
  if (!UCS_PTR_IS_PTR(request)) return;
  requests_[request] = {};
  unwatched_.push_back(request);
}

// False if nothing has happened.
bool UcxTransport::progress() {
  constexpr int kTurnsPerCall = 16;  // So that a call ends while data keeps coming.
  if (!worker_) return false;
  int turns = 0;
  while (turns < kTurnsPerCall && ucp_.worker_progress(worker_->get()) != 0) ++turns;
  close_failed_links();
  std::erase_if(unwatched_, [this](void* request) {
    if (ucp_.request_check_status(request) == UCS_INPROGRESS) return false;
    release(request);
    return true;
  });
  return turns > 0;
}

void UcxTransport::release(void* request) {
  auto entry = requests_.extract(request);
  if (entry.mapped().owner) unneeded_owners_.push_back(std::move(entry.mapped().owner));
  ucp_.request_free(request);
}

Transfer UcxTransport::track_send(ucs_status_ptr_t request, Transfer transfer) {
  if (UCS_PTR_IS_ERR(request)) {
    note_failure(links_[transfer.peer], UCS_PTR_STATUS(request));
    close_failed_links();
    return transfer;
  }
  if (request != nullptr) requests_[request] = {};
  transfer.id = std::bit_cast<std::uintptr_t>(request);
  return transfer;
}

Transfer UcxTransport::send(int peer, int tag, std::span<const std::byte> message) {
  const Call call(*this);
  const Transfer transfer{kFailedAtOnce, peer, message.size()};
  if (lost_.contains(peer)) return transfer;
  const ucp_request_param_t options = for_host_memory();
  return track_send(ucp_.tag_send_nbx(links_[peer].endpoint, message.data(), message.size(),
                                      own_sender_bits_ | static_cast<ucp_tag_t>(tag), &options),
                    transfer);
}

Transfer UcxTransport::flush(int peer) {
  const Call call(*this);
  const Transfer transfer{kFailedAtOnce, peer};
  if (lost_.contains(peer)) return transfer;
  const ucp_request_param_t options{};
  return track_send(ucp_.ep_flush_nbx(links_[peer].endpoint, &options), transfer);
}

Transfer UcxTransport::receive(int peer, int tag, std::span<std::byte> room) {
  const Call call(*this);
  return start_receive(peer, tag, room);
}

Transfer UcxTransport::start_receive(int peer, int tag, std::span<std::byte> room) {
  if (!worker_) return {kFailedAtOnce, peer, room.size(), /*is_receive=*/true};
  const bool from_any = peer == kAnyPeer;
  const ucp_request_param_t options = for_host_memory(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
  void* const request =
      ucp_.tag_recv_nbx(worker_->get(), room.data(), room.size(),
                        sender_bits(from_any ? 0 : peer) | static_cast<ucp_tag_t>(tag),
                        from_any ? ~kSenderBits : ~ucp_tag_t{0}, &options);
  if (UCS_PTR_IS_ERR(request)) check(UCS_PTR_STATUS(request), "ucp_tag_recv_nbx");
  requests_[request] = {/*is_receive=*/true, tag, room};
  return {std::bit_cast<std::uintptr_t>(request), peer, room.size(), /*is_receive=*/true};
}

bool UcxTransport::test(Transfer& transfer) {
  if (transfer.id == kOverAtOnce) return true;
  const Call call(*this);
  if (transfer.id == kFailedAtOnce || !worker_) {
    if (transfer.peer == kAnyPeer) return false;
    throw lost_.error_for(transfer.peer);
  }
  if (ucp_.request_check_status(request_in(transfer)) == UCS_INPROGRESS) progress();
  return transfer.is_receive ? test_receive(transfer) : test_send(transfer);
}

// UCX fails the sends of an endpoint that has failed.
bool UcxTransport::test_send(const Transfer& transfer) {
  const ucs_status_t status = ucp_.request_check_status(request_in(transfer));
  if (status == UCS_INPROGRESS) return false;
  release(request_in(transfer));
  if (status == UCS_OK) return true;
  note_failure(links_[transfer.peer], status);
  close_failed_links();
  throw lost_.error_for(transfer.peer);
}

// A receive belongs to no endpoint before it has met a message, so UCX lets it wait for ever.
bool UcxTransport::test_receive(Transfer& transfer) {
  void* const request = request_in(transfer);
  ucp_tag_recv_info_t message{};
  ucs_status_t status = ucp_.tag_recv_request_test(request, &message);
  const bool is_lost = transfer.peer != kAnyPeer && lost_.contains(transfer.peer);
  if (status == UCS_INPROGRESS && is_lost) {
    ucp_.request_cancel(worker_->get(), request);
    status = ucp_.tag_recv_request_test(request, &message);
    if (status == UCS_INPROGRESS) {  // A part has come, and the rest no longer can.
      unwatched_.push_back(request);
      throw lost_.error_for(transfer.peer);
    }
  }
  if (status == UCS_INPROGRESS) return false;
  const PendingRequest asked = requests_.at(request);
  release(request);
  if (status == UCS_OK || status == UCS_ERR_MESSAGE_TRUNCATED) {
    transfer.peer = static_cast<int>(message.sender_tag >> kSenderShift);
    transfer.bytes = message.length;
    if (status == UCS_OK) return true;
    throw Error(ErrorCode::Aborted,
                concat("a message from ", lost_.describe(transfer.peer), " is too long"));
  }
  if (transfer.peer == kAnyPeer) {  // Its sender is lost, but another may still send.
    transfer = start_receive(kAnyPeer, asked.tag, asked.room);
    return false;
  }
  note_failure(links_[transfer.peer], status);
  close_failed_links();
  throw lost_.error_for(transfer.peer);
}

void UcxTransport::cancel(Transfer& transfer, const std::shared_ptr<void>& owner) noexcept {
  const Call call(*this);
  if (transfer.id == kOverAtOnce || transfer.id == kFailedAtOnce || !worker_) return;
  void* const request = request_in(transfer);
  if (transfer.is_receive && ucp_.request_check_status(request) == UCS_INPROGRESS)
    ucp_.request_cancel(worker_->get(), request);
  if (ucp_.request_check_status(request) != UCS_INPROGRESS) {
    release(request);
    return;
  }
  requests_[request].owner = owner;
  unwatched_.push_back(request);
}

void UcxTransport::check_among(std::span<const int> ranks) {
  const Call call(*this);
  progress();
  lost_.check_among(ranks);
}

void UcxTransport::sleep(Duration limit) {
  pollfd events{-1, POLLIN, 0};
  {
    const Call call(*this);
    if (progress()) return;
    const ucs_status_t status = worker_ ? ucp_.worker_arm(worker_->get()) : UCS_ERR_CANCELED;
    if (status == UCS_ERR_BUSY) return;
    if (status == UCS_OK) events.fd = events_.get();
  }
  wait_for_descriptors({&events, 1}, limit);
}

// UCX would print a warning for each.
void UcxTransport::discard_unreceived() {
  const ucp_request_param_t options = for_host_memory(UCP_OP_ATTR_FLAG_NO_IMM_CMPL);
  ucp_tag_recv_info_t ignored{};
  while (ucp_tag_message_h message = ucp_.tag_probe_nb(worker_->get(), 0, 0, 1, &ignored)) {
    void* const request = ucp_.tag_msg_recv_nbx(worker_->get(), nullptr, 0, message, &options);
    if (UCS_PTR_IS_PTR(request)) ucp_.request_free(request);
  }
}

// Only the worker's end closes every socket, and so is sure to reach the peers.
void UcxTransport::abort() noexcept {
  const Call call(*this);
  if (!worker_) return;
  lost_.note_abort();
  for (const auto& [request, pending] : requests_) {
    if (pending.is_receive && ucp_.request_check_status(request) == UCS_INPROGRESS)
      ucp_.request_cancel(worker_->get(), request);
  }
  for (Link& link : links_) close_link(link);
  // UCX lets go of a closed endpoint, and fails its requests, only as it progresses.
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(100);
  const auto is_pending = [this](const auto& each) {
    return ucp_.request_check_status(each.first) == UCS_INPROGRESS;
  };
  while ((progress() || std::ranges::any_of(requests_, is_pending)) && Clock::now() < deadline) {
  }
  discard_unreceived();
  while (!requests_.empty()) release(requests_.begin()->first);
  unwatched_.clear();
  worker_.reset();
}

}  // namespace halay::ucx
