#include "runtime/core/resources.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <system_error>
#include <utility>

#include "runtime/core/processes.h"
#include "support/environment.h"
#include "support/text.h"

namespace halay {
namespace {

// Nothing if the file system does not tell, or has no limit.
std::optional<std::uintmax_t> free_bytes(const char* folder) {
  struct statvfs disk{};
  if (statvfs(folder, &disk) != 0 || disk.f_blocks == 0) return std::nullopt;
  const bool lacks_inodes = disk.f_files > 0 && disk.f_ffree < 16;
  return lacks_inodes ? 0 : (geteuid() == 0 ? disk.f_bfree : disk.f_bavail) * disk.f_frsize;
}

// Open MPI's name for a rank's segment is sm_segment.HOST.UID.JOB.LOCAL_RANK, with "vader" in 4.
bool is_mpis_segment(const std::filesystem::path& file, const Job& job) {
  const std::string name = file.filename();
  return (name.starts_with("sm_segment.") || name.starts_with("vader_segment.")) &&
         name.find(concat('.', geteuid(), '.')) != std::string::npos &&
         name.ends_with(concat('.', job.local_rank.value_or(0)));
}

// A rank that is starting has no segment yet. So it locks a byte of the folder, which stands for
// its user and local rank, and then looks for other holders. Of two such ranks, one sees the other.
bool is_another_rank_starting(const SegmentClaim& claim, const Job& job) {
  if (!claim) return false;
  struct flock byte{};
  byte.l_type = F_RDLCK;
  byte.l_start = (off_t{geteuid()} << 24) + job.local_rank.value_or(0);
  byte.l_len = 1;
  if (fcntl(dirfd(claim.get()), F_OFD_SETLK, &byte) != 0) return false;
  byte.l_type = F_WRLCK;
  return fcntl(dirfd(claim.get()), F_OFD_GETLK, &byte) == 0 && byte.l_type != F_UNLCK;
}

// JOB is a hash of 16 bits. If two jobs get the same, the later one overwrites the other's
// messages. Each version has another hash, so any other job's segment counts.
bool may_take_another_jobs_segment(const SegmentClaim& claim, const Job& job) {
  if (is_another_rank_starting(claim, job)) return true;
  std::error_code error;
  return std::ranges::any_of(std::filesystem::directory_iterator("/dev/shm", error),
                             [&](const auto& file) { return is_mpis_segment(file.path(), job); });
}

}  // namespace

// The variables and the order are Open MPI's.
std::string temporary_folder() {
  for (const char* name : {"TMPDIR", "TEMP", "TMP"}) {
    if (any_is_set({name})) return variable(name);
  }
  return "/tmp";
}

SegmentClaim place_mpis_shared_memory(const Job& job) {
  SegmentClaim claim(opendir("/dev/shm"), closedir);
  // Open MPI maps 16 MiB for each rank without reserving them, and Halay takes up to 8.
  const std::uintmax_t wanted = (std::uintmax_t{24} << 20) * job.local_size.value_or(8);
  const auto has_room = [&](const char* folder) {
    return free_bytes(folder).value_or(wanted) >= wanted;
  };
  // The launcher has a folder for each job, and removes it also after a crash.
  const std::string own = variable("PMIX_SERVER_TMPDIR");
  const bool has_own = access(own.c_str(), W_OK) == 0;
  const bool gives_way =
      has_own && has_room(own.c_str()) && may_take_another_jobs_segment(claim, job);
  if (has_room("/dev/shm") && !gives_way) return claim;
  const std::string folder = has_own ? own : temporary_folder();
  // Open MPI 5 calls the transport "sm", and takes 4's name too.
  if (!any_is_set({"OMPI_MCA_btl_sm_backing_directory"}))
    setenv("OMPI_MCA_btl_vader_backing_directory", folder.c_str(), 0);
  return claim;
}

void reserve_mpis_shared_memory() {
  constexpr off_t kUsedBytes = off_t{4} << 20;  // It hands the segment out from its start.
  const Job job = detect_job().value_or(Job{});
  std::istringstream mappings(process_file(getpid(), "maps"));
  for (std::string path; mappings >> path;) {
    if (!is_mpis_segment(path, job)) continue;
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (file < 0) continue;
    fallocate(file, FALLOC_FL_KEEP_SIZE, 0, kUsedBytes);
    close(file);
  }
}

std::optional<std::string> lack_of_descriptors(int count) {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  int unused = 0;
  for (int number = 0; std::cmp_less(number, limit.rlim_cur) && unused < count; ++number)
    unused += fcntl(number, F_GETFD) < 0 ? 1 : 0;
  if (unused == count) return std::nullopt;
  return concat("too few file descriptors: the limit on open files is ", limit.rlim_cur,
                ", which leaves ", unused, " where up to ", count,
                " are needed. Raise it with ulimit -n.");
}

std::optional<std::string> lack_of_temporary_space(std::uintmax_t bytes) {
  const std::string name = temporary_folder();
  const auto problem = [&](const std::string& reason) {
    return concat("MPI cannot keep its temporary files in ", quote(name), ": ", reason,
                  ". Set TMPDIR to a folder with room.");
  };
  std::error_code error;
  std::filesystem::path folder = std::filesystem::absolute(name, error);
  // MPI makes the folders that are missing.
  while (!std::filesystem::exists(folder, error) && folder.has_relative_path())
    folder = folder.parent_path();
  if (access((folder / ".").c_str(), W_OK) != 0)
    return problem(std::generic_category().message(errno));
  const std::uintmax_t left = free_bytes(folder.c_str()).value_or(bytes);
  if (left < bytes) return problem(concat("only ", left >> 10, " KiB of space are left"));
  return std::nullopt;
}

}  // namespace halay
