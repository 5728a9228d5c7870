#include "runtime/transport/ucx/worker.h"

#include <halay/error.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <sstream>

#include "runtime/core/launch_environment.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay::ucx {
namespace {

// All of a process's workers share one thread and one epoll set. A fork would lack the thread, and
// add its own sockets to its parent's set.
std::shared_ptr<void> mark_use_of_ucx() {
  static std::atomic<int> workers = 0;
  static std::atomic<pid_t> user = 0;
  if (workers > 0 && user != getpid()) {
    throw Error(ErrorCode::Aborted,
                "this process cannot join a job on several hosts, since its parent was using UCX "
                "when it forked. Shut the parent's runtime down first, or spawn the process.");
  }
  user = getpid();
  ++workers;
  return {nullptr, [](void*) { --workers; }};
}

// UCX's thread inherits the mask. The application's handlers belong on its own threads.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t signals;
    sigfillset(&signals);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
    pthread_sigmask(SIG_BLOCK, &signals, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

bool is_at_least(unsigned wanted_minor) {
  unsigned major = 0, minor = 0, release = 0;
  library().get_version(&major, &minor, &release);
  return major > 1 || minor >= wanted_minor;
}

// The name has its prefix from 1.17 on. Most versions take the wrong one too, and then ignore it.
void turn_on_for_tcp(ucp_config_t* config, const std::string& name) {
  if (any_is_set({("UCX_TCP_" + name).c_str()})) return;
  const std::string key = is_at_least(17) ? "TCP_" + name : name;
  check(library().config_modify(config, key.c_str(), "y"), "ucp_config_modify");
}

// From 1.16 on, UCX leaves out all bridges, even one that is named. With a list of devices it can
// be allowed them, and still takes none that is not on the list, such as docker0.
bool hides_a_chosen_bridge() {
  const std::string devices = variable("UCX_NET_DEVICES");
  if (!is_at_least(16) || devices.starts_with('^')) return false;
  std::istringstream list(devices);
  for (std::string name; std::getline(list, name, ',');) {
    if (access(concat("/sys/class/net/", name, "/bridge").c_str(), F_OK) == 0) return true;
  }
  return false;
}

std::shared_ptr<ucp_context> make_context(int size, bool stays_on_loopback) {
  const Library& ucp = library();
  ucp_config_t* config = nullptr;
  check(ucp.config_read(nullptr, nullptr, &config), "ucp_config_read");
  const std::shared_ptr<ucp_config_t> releases(config, ucp.config_release);
  if (stays_on_loopback && !any_is_set({"UCX_NET_DEVICES"}))
    check(ucp.config_modify(config, "NET_DEVICES", "lo"), "ucp_config_modify");
  // In UCX's shared memory, a rank may read from a peer that has aborted and reused its buffers.
  if (!any_is_set({"UCX_TLS"})) check(ucp.config_modify(config, "TLS", "^sm"), "ucp_config_modify");
  // Otherwise a host that drops packets blocks UCX's calls for minutes.
  turn_on_for_tcp(config, "CONN_NB");
  if (hides_a_chosen_bridge()) turn_on_for_tcp(config, "BRIDGE_ENABLE");

  ucp_params_t wanted{};
  wanted.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_TAG_SENDER_MASK |
                      UCP_PARAM_FIELD_ESTIMATED_NUM_EPS;
  wanted.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  wanted.tag_sender_mask = kSenderBits;
  wanted.estimated_num_eps = size;
  ucp_context_h context = nullptr;
  // The version whose interface this code uses. With that of the headers, an older library warns.
  check(ucp.init_version(1, 13, &wanted, config, &context), "ucp_init");
  return {context, ucp.cleanup};
}

}  // namespace

Worker::Worker(int size, bool stays_on_loopback) : mark_(mark_use_of_ucx()) {
  const BlockedSignals for_its_thread;
  context_ = make_context(size, stays_on_loopback);
  ucp_worker_params_t wanted{};
  wanted.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
  // Nothing can cancel a receive whose sender has stopped in mid-message. The worker's end frees
  // it.
  wanted.flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK;
  wanted.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucp_worker_h worker = nullptr;
  check(library().worker_create(context_.get(), &wanted, &worker), "ucp_worker_create");
  worker_ = {worker, library().worker_destroy};
}

std::string Worker::address(bool for_network) const {
  ucp_worker_attr_t asked{};
  asked.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS;
  asked.address_flags = for_network ? UCP_WORKER_ADDRESS_FLAG_NET_ONLY : 0;
  check(library().worker_query(get(), &asked), "ucp_worker_query");
  std::string bytes(reinterpret_cast<const char*>(asked.address), asked.address_length);
  library().worker_release_address(get(), asked.address);
  return bytes;
}

int Worker::descriptor() const {
  int number = -1;
  check(library().worker_get_efd(get(), &number), "ucp_worker_get_efd");
  return number;
}

}  // namespace halay::ucx
