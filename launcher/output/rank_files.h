#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/base/descriptor.h"
#include "launcher/output/chunk.h"

namespace halay::launcher {

/// A copy of each rank's output, byte for byte, in FOLDER/rank.N/stdout and stderr.
class RankFiles {
 public:
  /// Makes or empties the files, unless `folder` is empty. Throws Failure.
  RankFiles(const std::string& folder, int ranks);

  /// Returns a warning the first time that it fails. A further rank gets its files now.
  std::optional<std::string> take(int rank, Stream stream, std::string_view bytes);

  bool has_failed() const { return has_failed_; }

 private:
  struct File {
    std::string path;
    Descriptor descriptor;
  };

  void open_files(int rank);

  std::string folder_;
  std::size_t digits_;
  std::map<std::pair<int, Stream>, File> files_;
  bool has_failed_ = false;
};

}  // namespace halay::launcher
