#include "runtime/ipc/arena.h"

#include <fcntl.h>
#include <halay/error.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "runtime/ipc/segment.h"
#include "support/text.h"

namespace halay {
namespace {

constexpr std::size_t kLargestBuffer = std::size_t{1} << 48;

[[noreturn]] void refuse_allocation(std::size_t bytes, int error) {
  std::string text =
      concat("cannot allocate ", bytes,
             " bytes of shared memory in /dev/shm: ", std::generic_category().message(error));
  if (error == ENOSPC) text += ". In a container, give /dev/shm more room (docker run --shm-size).";
  if (error == EFBIG) text += ". Raise ulimit -f.";
  if (error == ENOMEM) text += ". See ulimit -v and vm.max_map_count.";
  throw Error(ErrorCode::InvalidArgument, text);
}

// Returns an errno, or 0.
int reserve_pages(int file, std::uint64_t offset, std::size_t bytes) {
  // Linux would first fill /dev/shm, which other programs need too.
  struct statvfs room{};
  if (fstatvfs(file, &room) == 0 && room.f_blocks > 0 && bytes / room.f_frsize > room.f_bavail)
    return ENOSPC;
  // Linux would send SIGXFSZ.
  rlimit longest{};
  if (getrlimit(RLIMIT_FSIZE, &longest) == 0 && offset + bytes > longest.rlim_cur) return EFBIG;

  // In parts, since a signal undoes the call that it interrupts.
  constexpr std::size_t kPart = std::size_t{2} << 20;
  for (std::size_t done = 0; done < bytes;) {
    const std::size_t part = std::min(kPart, bytes - done);
    const int error =
        posix_fallocate(file, static_cast<off_t>(offset + done), static_cast<off_t>(part));
    if (error == 0) {
      done += part;
    } else if (error != EINTR) {
      return error;
    }
  }
  return 0;
}

struct flock lock_of(short type, std::uint64_t offset, std::size_t bytes) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(offset);
  lock.l_len = static_cast<off_t>(bytes);
  return lock;
}

// False if the child of a fork still has them.
bool release_pages(int file, std::uint64_t offset, std::size_t bytes) {
  struct flock other = lock_of(F_WRLCK, offset, bytes);
  if (fcntl(file, F_OFD_GETLK, &other) == 0 && other.l_type != F_UNLCK) return false;
  fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
            static_cast<off_t>(bytes));
  return true;
}

bool remap_privately(std::byte* data, int file, std::uint64_t offset, std::size_t bytes) {
  return mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file,
              static_cast<off_t>(offset)) != MAP_FAILED;
}

}  // namespace

Arena& Arena::get() {
  static auto* const instance = new Arena;  // Never destroyed: buffers may be static.
  return *instance;
}

Arena::Arena() {
  pthread_atfork([] { get().before_fork(); }, [] { get().after_fork_in_parent(); },
                 [] { get().after_fork_in_child(); });
}

Arena::File Arena::file() {
  const std::scoped_lock lock(mutex_);
  if (File known = file_.lock()) return known;
  OwnedDescriptor made(open("/dev/shm", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  if (!made) return nullptr;
  File fresh = std::make_shared<const OwnedDescriptor>(std::move(made));
  file_ = fresh;
  end_ = 0;
  held_by_forks_.clear();
  return fresh;
}

void* Arena::allocate(std::size_t bytes) {
  if (bytes > kLargestBuffer) refuse_allocation(bytes, ENOSPC);
  const File own = file();
  if (!own) refuse_allocation(bytes, errno);
  Span span{0, whole_pages(bytes)};
  {
    const std::scoped_lock lock(mutex_);
    retry_held_spans();
    span.offset = std::exchange(end_, end_ + span.bytes);
  }

  // Without the lock, which the engine takes for each large op.
  int error = reserve_pages(own->get(), span.offset, span.bytes);
  void* data = MAP_FAILED;
  if (error == 0) {
    data = mmap(nullptr, span.bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, own->get(),
                static_cast<off_t>(span.offset));
    error = errno;
  }
  if (data == MAP_FAILED) release_pages(own->get(), span.offset, span.bytes);

  const std::scoped_lock lock(mutex_);
  if (data == MAP_FAILED) {
    if (end_ == span.offset + span.bytes) end_ = span.offset;  // No peer has heard of it.
    refuse_allocation(bytes, error);
  }
  buffers_.emplace(static_cast<std::byte*>(data), Buffer{own, span});
  has_buffers_ = true;
  return data;
}

void Arena::free(void* data) noexcept {
  std::unique_lock lock(mutex_);
  const auto node = buffers_.extract(static_cast<std::byte*>(data));
  if (node.empty()) return;
  has_buffers_ = !buffers_.empty();
  retry_held_spans();
  lock.unlock();

  const Buffer& buffer = node.mapped();
  munmap(data, buffer.span.bytes);
  if (!buffer.file || buffer.has_unknown_readers) return;
  if (release_pages(buffer.file->get(), buffer.span.offset, buffer.span.bytes)) return;
  lock.lock();
  held_by_forks_.push_back(buffer.span);
}

void Arena::retry_held_spans() {
  const File own = file_.lock();
  if (!own) return;
  std::erase_if(held_by_forks_, [&](const Span& span) {
    return release_pages(own->get(), span.offset, span.bytes);
  });
}

Arena::Buffers::const_iterator Arena::buffer_around(const void* data) const {
  const auto* byte = static_cast<const std::byte*>(data);
  auto found = buffers_.upper_bound(byte);
  if (found == buffers_.begin()) return buffers_.end();
  --found;
  return std::less{}(byte, found->first + found->second.span.bytes) ? found : buffers_.end();
}

std::optional<std::uint64_t> Arena::locate(const void* data, std::size_t bytes) const {
  if (!has_buffers_) return std::nullopt;
  const std::scoped_lock lock(mutex_);
  const auto found = buffer_around(data);
  if (found == buffers_.end() || !found->second.is_shared) return std::nullopt;
  const std::size_t skipped = static_cast<const std::byte*>(data) - found->first;
  if (bytes > found->second.span.bytes - skipped) return std::nullopt;
  return found->second.span.offset + skipped;
}

bool Arena::make_private(const void* data) {
  const std::scoped_lock lock(mutex_);
  const auto found = buffer_around(data);
  if (found == buffers_.end() || !found->second.is_shared) return true;
  std::byte* const begin = found->first;
  Buffer& buffer = buffers_.at(begin);
  if (!remap_privately(begin, buffer.file->get(), buffer.span.offset, buffer.span.bytes))
    return false;
  buffer.is_shared = false;

  // A write makes Linux copy the page. This one loses nothing that another thread writes meanwhile.
  const std::size_t page = whole_pages(1);
  for (std::size_t at = 0; at < buffer.span.bytes; at += page) {
    const std::atomic_ref first(begin[at]);
    std::byte value = first.load();
    first.compare_exchange_strong(value, value);
  }
  return true;
}

// Such a lock belongs to one opening of the file, and lasts as long as a mapping of that does.
void Arena::before_fork() {
  mutex_.lock();
  const File own = file_.lock();
  if (!own || buffers_.empty()) return;
  childs_file_ =
      OwnedDescriptor(open(concat("/proc/self/fd/", own->get()).c_str(), O_RDONLY | O_CLOEXEC));
  for (auto& [data, buffer] : buffers_) {
    if (!buffer.is_shared) continue;
    struct flock lock = lock_of(F_RDLCK, buffer.span.offset, buffer.span.bytes);
    if (fcntl(childs_file_.get(), F_OFD_SETLK, &lock) != 0) buffer.has_unknown_readers = true;
  }
}

void Arena::after_fork_in_parent() {
  childs_file_ = OwnedDescriptor();
  mutex_.unlock();
}

void Arena::after_fork_in_child() {
  for (auto& [data, buffer] : buffers_) {
    if (std::exchange(buffer.is_shared, false)) {
      const int from = childs_file_ ? childs_file_.get() : buffer.file->get();
      remap_privately(data, from, buffer.span.offset, buffer.span.bytes);
    }
    buffer.file = nullptr;
  }
  file_.reset();
  childs_file_ = OwnedDescriptor();
  mutex_.unlock();
}

}  // namespace halay
