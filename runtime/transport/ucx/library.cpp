#include "runtime/transport/ucx/library.h"

#include <dlfcn.h>
#include <halay/error.h>

#include <array>
#include <cstdlib>
#include <utility>
#include <vector>

#include "runtime/core/launch_environment.h"
#include "runtime/transport/ucx/ucx_endpoint.h"
#include "support/text.h"

namespace halay::ucx {
namespace {

// UCX reads these while it loads, and only from the environment. They keep it from taking signals,
// from starting a thread for its file system, and from spending 0.4 s on hooks for malloc and mmap.
constexpr std::array<std::pair<const char*, const char*>, 5> kLoadSettings{{
    {"UCX_ERROR_SIGNALS", ""},
    {"UCX_HANDLE_ERRORS", "none"},
    {"UCX_DEBUG_SIGNO", "0"},
    {"UCX_VFS_ENABLE", "n"},
    {"UCX_MEM_EVENTS", "no"},
}};

void* open_library() {
  std::vector<const char*> added;
  for (const auto& [name, value] : kLoadSettings) {
    if (!any_is_set({name}) && setenv(name, value, 1) == 0) added.push_back(name);
  }
  void* handle = dlopen("libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  const std::string problem = handle == nullptr ? dlerror() : "";
  if (handle == nullptr) handle = dlopen(HALAY_UCX_FOLDER "/libucp.so.0", RTLD_NOW | RTLD_LOCAL);
  for (const char* name : added) unsetenv(name);
  if (handle != nullptr) return handle;
  throw Error(ErrorCode::Aborted,
              concat("a job on several hosts needs MPI or UCX, but no MPI launcher started this "
                     "one, and UCX cannot be loaded: ",
                     problem, '.', kNewLine,
                     "Install it on every host (apt install libucx0, or conda install -c "
                     "conda-forge ucx), or start the job with halayrun, mpirun or srun."));
}

// Converts to a pointer to any function.
struct Symbol {
  void* address;

  template <typename Function>
  operator Function*() const {  // NOLINT(google-explicit-constructor)
    return reinterpret_cast<Function*>(address);
  }
};

Library load_library() {
  void* const handle = open_library();
  const auto find = [handle](const char* name) {
    if (void* address = dlsym(handle, name)) return Symbol{address};
    throw Error(ErrorCode::Aborted, concat("this UCX lacks ", name, ". Install 1.13 or later."));
  };
  return {.status_string = find("ucs_status_string"),
          .get_version_string = find("ucp_get_version_string"),
          .config_read = find("ucp_config_read"),
          .config_modify = find("ucp_config_modify"),
          .config_release = find("ucp_config_release"),
          .init_version = find("ucp_init_version"),
          .cleanup = find("ucp_cleanup"),
          .worker_create = find("ucp_worker_create"),
          .worker_destroy = find("ucp_worker_destroy"),
          .worker_query = find("ucp_worker_query"),
          .worker_release_address = find("ucp_worker_release_address"),
          .worker_get_efd = find("ucp_worker_get_efd"),
          .worker_arm = find("ucp_worker_arm"),
          .worker_progress = find("ucp_worker_progress"),
          .ep_create = find("ucp_ep_create"),
          .ep_flush_nbx = find("ucp_ep_flush_nbx"),
          .ep_close_nbx = find("ucp_ep_close_nbx"),
          .tag_send_nbx = find("ucp_tag_send_nbx"),
          .tag_recv_nbx = find("ucp_tag_recv_nbx"),
          .tag_probe_nb = find("ucp_tag_probe_nb"),
          .tag_msg_recv_nbx = find("ucp_tag_msg_recv_nbx"),
          .tag_recv_request_test = find("ucp_tag_recv_request_test"),
          .request_check_status = find("ucp_request_check_status"),
          .request_cancel = find("ucp_request_cancel"),
          .request_free = find("ucp_request_free")};
}

}  // namespace

const Library& library() {
  static const Library loaded = load_library();
  return loaded;
}

void check(ucs_status_t status, const char* call) {
  if (status == UCS_OK) return;
  throw Error(ErrorCode::Aborted,
              concat("UCX's ", call, " failed: ", library().status_string(status)));
}

std::string describe_library() try { return library().get_version_string(); } catch (const Error&) {
  return "built in, but libucp.so.0 cannot be loaded";
}

}  // namespace halay::ucx
