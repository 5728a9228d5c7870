#include "runtime/ipc/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>
#include <system_error>

#include "support/text.h"

namespace halay {
namespace {

constexpr const char* kDifferentFolders = "the ranks of its host have different /dev/shm folders";

// Closes a descriptor, also if a wait for the other ranks throws.
class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(-1); }

  int get() const { return number_; }

  void reset(int number) {
    if (number_ >= 0) close(number_);
    number_ = number;
  }

 private:
  int number_ = -1;
};

// The first rank makes a file without a name, and the others open it through its /proc entry. So
// nothing can be left behind. False on all if any cannot, as from another container.
bool open_unnamed(Bootstrap& host, Descriptor& file) {
  if (host.rank() == 0) file.reset(open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  const std::string path = allgather(host, concat("/proc/", getpid(), "/fd/", file.get())).front();
  const std::string identity = identity_of(path);
  const bool is_same_file = allgather(host, identity).front() == identity && !identity.empty();
  if (host.rank() != 0 && is_same_file) file.reset(open(path.c_str(), O_RDWR | O_CLOEXEC));
  return !any_rank(host, file.get() < 0);
}

// The first rank makes a file that did not exist, and unlinks it once all have tried to open it.
// Returns an errno, or 0.
int open_named(Bootstrap& host, Descriptor& file) {
  std::random_device random;
  const std::string own = concat("/halay-", getpid(), '-', random(), '-', random());
  int error = 0;
  std::unique_ptr<const char, int (*)(const char*)> unlinks(nullptr, shm_unlink);
  const auto open_with = [&](const std::string& name, int flags) {
    const int number = shm_open(name.c_str(), O_RDWR | flags, 0600);
    error = number < 0 ? errno : 0;
    file.reset(number);
  };
  if (host.rank() == 0) {
    open_with(own, O_CREAT | O_EXCL);
    if (error == 0) unlinks.reset(own.c_str());
  }
  const std::string name = allgather(host, error == 0 ? own : "").front();
  if (host.rank() != 0) open_with(name, 0);
  barrier(host);
  return error;
}

}  // namespace

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

std::string identity_of(const std::string& path) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 ? concat(status.st_dev, ':', status.st_ino) : "";
}

Segment::Segment(Bootstrap& host, std::size_t region_bytes)
    : stride_(whole_pages(region_bytes)), bytes_(stride_ * host.size()) {
  Descriptor file;
  const int error = open_unnamed(host, file) ? 0 : open_named(host, file);
  if (error == 0) {
    attach(file.get(), host.rank());
  } else if (error == ENOENT && host.rank() != 0) {
    problem_ = kDifferentFolders;
  } else {
    note_problem("shm_open", error);
  }

  if (memory_) *region(host.rank()) = std::byte{1};
  const std::vector<std::string> problems = allgather(host, problem_);
  if (std::ranges::all_of(problems, &std::string::empty) && !sees_every_mark(host.size())) {
    problem_ = kDifferentFolders;
  }
  barrier(host);
  if (memory_) *region(host.rank()) = std::byte{0};
}

void Segment::attach(int descriptor, int local_rank) {
  if (ftruncate(descriptor, static_cast<off_t>(bytes_)) != 0) {
    note_problem("ftruncate", errno);
    return;
  }
  // Each rank reserves its own region, which puts the pages on its NUMA node.
  int error = EINTR;
  while (error == EINTR) {
    error = posix_fallocate(descriptor, static_cast<off_t>(local_rank * stride_),
                            static_cast<off_t>(stride_));
  }
  if (error != 0) {
    note_problem("posix_fallocate", error);
    return;
  }
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) {
    note_problem("mmap", errno);
    return;
  }
  memory_ = {static_cast<std::byte*>(memory),
             [bytes = bytes_](std::byte* used) { munmap(used, bytes); }};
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
