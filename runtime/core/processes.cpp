#include "runtime/core/processes.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

namespace halay {

std::string process_file(pid_t pid, const char* name) {
  std::ostringstream text;
  text << std::ifstream("/proc/" + std::to_string(pid) + '/' + name).rdbuf();
  return text.str();
}

std::string process_variable(pid_t pid, std::string_view name) {
  std::istringstream entries(process_file(pid, "environ"));
  const std::string start = std::string(name) + '=';
  for (std::string entry; std::getline(entries, entry, '\0');) {
    if (entry.starts_with(start)) return entry.substr(start.size());
  }
  return {};
}

std::vector<OpenFile> open_files_of(pid_t pid) {
  namespace fs = std::filesystem;
  std::vector<OpenFile> files;
  std::error_code error, ignored;
  for (fs::directory_iterator file("/proc/" + std::to_string(pid) + "/fd", error), end;
       !error && file != end; file.increment(error)) {
    const fs::perms mode = file->symlink_status(ignored).permissions();
    files.push_back(
        {fs::read_symlink(*file, ignored), (mode & fs::perms::owner_write) != fs::perms::none});
  }
  return files;
}

ProcessStatus status_of(pid_t pid) {
  const std::string text = process_file(pid, "stat");
  std::istringstream fields(text.substr(text.rfind(')') + 1));  // After the program's name.
  ProcessStatus status;
  long skipped = 0;
  unsigned flags = 0;
  fields >> status.state >> status.parent >> skipped >> skipped >> skipped >> skipped >> flags;
  constexpr unsigned kForkedWithoutExec = 0x40;
  status.is_fork = (flags & kForkedWithoutExec) != 0;
  return status;
}

bool has_signal(pid_t pid, const std::string& mask, int signal) {
  const std::string text = process_file(pid, "status");
  const std::size_t at = text.find('\n' + mask + ':');
  if (at == std::string::npos) return false;
  return ((std::strtoull(&text[at + mask.size() + 2], nullptr, 16) >> (signal - 1)) & 1) != 0;
}

std::vector<pid_t> ancestors_of(pid_t pid) {
  std::vector<pid_t> ancestors;
  while ((pid = status_of(pid).parent) > 0) ancestors.push_back(pid);
  return ancestors;
}

std::vector<pid_t> descendants_of(pid_t ancestor) {
  std::map<pid_t, std::vector<pid_t>> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (pid == 0) continue;
    if (const ProcessStatus status = status_of(pid); status.is_alive())
      children[status.parent].push_back(pid);
  }
  std::vector<pid_t> found = children[ancestor];
  for (std::size_t i = 0; i < found.size(); ++i) {
    const std::vector<pid_t>& more = children[found[i]];
    found.insert(found.end(), more.begin(), more.end());
  }
  return found;
}

}  // namespace halay
