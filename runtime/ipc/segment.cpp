#include "runtime/ipc/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <random>
#include <system_error>

#include "support/text.h"

namespace halay {
namespace {

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

std::string identity_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? concat(status.st_dev, ':', status.st_ino) : "";
}

// The first rank makes a file without a name, and the others open it through its /proc entry. So
// nothing can be left behind. -1 on all if any cannot, as from another container.
int open_unnamed(const mpi::Communicator& host) {
  int descriptor = host.rank() == 0 ? open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;
  const std::string path = host.allgather(concat("/proc/", getpid(), "/fd/", descriptor)).front();
  const std::string identity = identity_of(path);
  const bool is_same_file = host.allgather(identity).front() == identity && !identity.empty();
  if (host.rank() != 0 && is_same_file) descriptor = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (!host.any(descriptor < 0)) return descriptor;
  if (descriptor >= 0) close(descriptor);
  return -1;
}

}  // namespace

void unlink_openmp_marker() {
  static std::atomic<bool> unlinked = false;
  if (unlinked) return;
  const std::string name = concat("/__KMP_REGISTERED_LIB_", getpid(), '_', getuid());
  if (shm_unlink(name.c_str()) == 0) unlinked = true;
}

Segment::Segment(const mpi::Communicator& host, std::size_t region_bytes)
    : stride_(whole_pages(region_bytes)), bytes_(stride_ * host.size()) {
  int descriptor = open_unnamed(host);
  if (descriptor < 0) descriptor = open_named(host);
  if (descriptor >= 0) {
    attach(descriptor, host.rank());
    close(descriptor);
  }

  if (memory_ != nullptr) *region(host.rank()) = std::byte{1};
  const std::vector<std::string> problems = host.allgather(problem_);
  if (std::ranges::all_of(problems, &std::string::empty) && !sees_every_mark(host.size())) {
    problem_ = "the ranks of its host have different /dev/shm folders";
  }
  host.barrier();
  if (memory_ != nullptr) *region(host.rank()) = std::byte{0};
}

Segment::~Segment() {
  if (memory_ != nullptr) munmap(memory_, bytes_);
}

// Whoever comes first makes the file, and all of them unlink it. If ranks see different /dev/shm
// folders, their marks show it.
int Segment::open_named(const mpi::Communicator& host) {
  const std::string name =
      host.allgather(concat("/halay-", getpid(), '-', std::random_device()())).front();
  const int descriptor = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
  if (descriptor < 0) note_problem("shm_open", errno);
  host.barrier();
  shm_unlink(name.c_str());
  return descriptor;
}

void Segment::attach(int descriptor, int local_rank) {
  if (ftruncate(descriptor, static_cast<off_t>(bytes_)) != 0) {
    return note_problem("ftruncate", errno);
  }
  // Each rank reserves its own region, which puts the pages on its NUMA node.
  int error = EINTR;
  while (error == EINTR) {
    error = posix_fallocate(descriptor, static_cast<off_t>(local_rank * stride_),
                            static_cast<off_t>(stride_));
  }
  if (error != 0) return note_problem("posix_fallocate", error);
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) return note_problem("mmap", errno);
  memory_ = static_cast<std::byte*>(memory);
}

bool Segment::sees_every_mark(int ranks) const {
  for (int rank = 0; rank < ranks; ++rank) {
    if (*region(rank) == std::byte{0}) return false;
  }
  return true;
}

void Segment::note_problem(const char* call, int error) {
  problem_ = concat(call, " for ", bytes_,
                    " bytes of /dev/shm failed: ", std::generic_category().message(error));
}

}  // namespace halay
