#include "launcher/output/rank_files.h"

#include <fcntl.h>

#include <filesystem>
#include <utility>

#include "launcher/base/failure.h"
#include "support/text.h"

namespace halay::launcher {

RankFiles::RankFiles(const std::string& folder, int ranks) {
  if (folder.empty()) return;
  for (int rank = 0; rank < ranks; ++rank) {
    std::string number = std::to_string(rank);
    number.insert(0, std::to_string(ranks - 1).size() - number.size(), '0');
    const std::filesystem::path own = std::filesystem::path(folder) / ("rank." + number);
    std::error_code ignored;  // open() says it too.
    std::filesystem::create_directories(own, ignored);
    for (const Stream stream : {Stream::Out, Stream::Err}) {
      const std::string path = own / (stream == Stream::Out ? "stdout" : "stderr");
      Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
      if (!file) throw Failure(kUsage, concat("cannot write ", quote(path), ": ", system_reason()));
      files_[{rank, stream}] = {path, std::move(file)};
    }
  }
}

std::optional<std::string> RankFiles::take(const Chunk& chunk) {
  const auto file = files_.find({chunk.rank, chunk.stream});
  if (file == files_.end() || write_all(file->second.descriptor.get(), chunk.bytes) ||
      std::exchange(has_failed_, true)) {
    return std::nullopt;
  }
  return concat("cannot write ", quote(file->second.path), ": ", system_reason(),
                ". The job goes on.");
}

}  // namespace halay::launcher
