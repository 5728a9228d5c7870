#include "launcher/output/rank_files.h"

#include <fcntl.h>

#include <cstdlib>
#include <filesystem>
#include <utility>

#include "launcher/base/failure.h"
#include "support/text.h"

namespace halay::launcher {

RankFiles::RankFiles(const std::string& folder, int ranks)
    : folder_(folder), digits_(std::to_string(ranks - 1).size()) {
  if (folder.empty()) return;
  for (int rank = 0; rank < ranks; ++rank) open_files(rank);
}

void RankFiles::open_files(int rank) {
  std::string number = std::to_string(rank);
  if (number.size() < digits_) number.insert(0, digits_ - number.size(), '0');
  const std::filesystem::path own = std::filesystem::path(folder_) / ("rank." + number);
  std::error_code ignored;  // open() says it too.
  std::filesystem::create_directories(own, ignored);
  for (const Stream stream : {Stream::Out, Stream::Err}) {
    const std::string path = own / (stream == Stream::Out ? "stdout" : "stderr");
    Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    if (!file) throw Failure(kUsage, concat("cannot write ", quote(path), ": ", system_reason()));
    files_[{rank, stream}] = {path, std::move(file)};
  }
}

std::optional<std::string> RankFiles::take(int rank, Stream stream, std::string_view bytes) try {
  if (folder_.empty()) return std::nullopt;
  if (!files_.contains({rank, stream})) open_files(rank);
  const File& file = files_.at({rank, stream});
  if (write_all(file.descriptor.get(), bytes)) return std::nullopt;
  throw Failure(EXIT_FAILURE, concat("cannot write ", quote(file.path), ": ", system_reason()));
} catch (const Failure& failure) {
  if (std::exchange(has_failed_, true)) return std::nullopt;
  return concat(failure.what(), ". The job goes on.");
}

}  // namespace halay::launcher
