#include "tests/elastic/live_workers.h"

#include <filesystem>
#include <fstream>
#include <sstream>

#include "support/text.h"
#include "tests/jobs/job.h"

namespace halay::test {

void LiveWorkers::update() {
  const std::string prefix = "worker-";
  for (const auto& file : std::filesystem::directory_iterator(folder_)) {
    const std::string name = file.path().filename();
    if (!name.starts_with(prefix) || !known_logs_.insert(name).second) continue;
    const int number = std::stoi(name.substr(prefix.size()));
    silent_[number].number = number;
  }
  std::erase_if(silent_, [this](auto& entry) {
    read_log(entry.second);
    return entry.second.pid != 0 && live_.insert(entry).second;
  });
  for (auto& [number, worker] : live_) read_log(worker);
  std::erase_if(live_, [](const auto& entry) { return !is_running(entry.second.pid); });
}

void LiveWorkers::read_log(LiveWorker& worker) const {
  std::ifstream log(concat(folder_, "/worker-", worker.number, ".log"));
  log.seekg(worker.bytes_read);
  // A line without its end is still being written.
  for (std::string line; std::getline(log, line) && !log.eof();) {
    worker.bytes_read += std::ssize(line) + 1;
    if (line.starts_with("commit")) ++worker.commits;
    if (line.starts_with("failure")) worker.has_failed = true;
    if (!line.starts_with("start") && !line.starts_with("resume")) continue;
    std::istringstream words(line);
    std::string word;
    words >> word;
    if (word == "resume") {
      words >> worker.round >> worker.rank >> worker.size;
      worker.commits = 0;
      worker.has_failed = false;
      continue;
    }
    words >> word >> worker.pid >> worker.slot >> word >> word >> word >> word;
    if (word.starts_with("testhost")) worker.host = word.back() - '0';
  }
}

}  // namespace halay::test
