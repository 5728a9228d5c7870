#include "examples/data.h"

#include <zlib.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

#include "support/text_file.h"

namespace {

namespace fs = std::filesystem;

[[noreturn]] void reject(const fs::path& path, const std::string& reason) {
  throw std::runtime_error(path.string() + ": " + reason);
}

// Returns nothing for a binary file. Other text ends with a newline, unless it is empty.
std::optional<std::string> read_lines(const fs::path& path, std::size_t most_bytes) {
  using Cause = halay::TextFileError::Cause;
  try {
    std::string text = halay::read_text_file(path, most_bytes);
    if (!text.empty() && text.back() != '\n') text += '\n';
    return text;
  } catch (const halay::TextFileError& error) {
    if (error.cause == Cause::Binary) return std::nullopt;
    if (error.cause == Cause::TooLarge) reject(path, "takes the text past the limit of 1 GiB");
    if (error.cause == Cause::BadUtf16) reject(path, "starts like UTF-16 text, but is not");
    reject(path, "cannot be opened");
  }
}

std::vector<fs::path> files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      files.push_back(entry->path());
    }
  }
  std::ranges::sort(files);
  return files;
}

fs::path find_idx(const fs::path& folder, const std::string& stem, int dimensions) {
  if (!fs::is_directory(folder)) reject(folder, "is not a folder");
  const std::string tail = "idx" + std::to_string(dimensions) + "-ubyte";
  for (const char* ending : {"", ".gz"}) {
    for (const char* separator : {"-", "."}) {
      fs::path path = folder / std::string(stem).append(separator).append(tail).append(ending);
      if (fs::is_regular_file(path)) return path;
    }
  }
  reject(folder / (stem + '-' + tail), "is missing, with or without .gz");
}

}  // namespace

std::string read_text(const std::vector<std::string>& paths) {
  std::string text;
  const auto append = [&text](const fs::path& path) {
    const auto more = read_lines(path, kMostInputBytes - std::min(text.size(), kMostInputBytes));
    if (more) text += *more;
    return more.has_value();
  };
  for (const std::string& path : paths) {
    if (!fs::exists(path)) reject(path, "no such file or folder");
    if (fs::is_directory(path)) {
      for (const fs::path& file : files_under(path)) append(file);
    } else if (!append(path)) {
      reject(path, "is not a text file: it holds NUL bytes");
    }
  }
  return text;
}

IdxArray read_idx(const fs::path& folder, const std::string& stem, int dimensions) {
  const fs::path path = find_idx(folder, stem, dimensions);
  // zlib passes a file that is not gzipped through as it is.
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) reject(path, "cannot be opened");
  const auto read = [&](std::uint8_t* to, std::size_t bytes) {
    const int count = gzread(file.get(), to, static_cast<unsigned>(bytes));
    int error = Z_OK;
    gzerror(file.get(), &error);
    if (error != Z_OK && error != Z_BUF_ERROR) reject(path, "is a damaged gzip file");
    return std::cmp_equal(count, bytes);
  };

  std::array<std::uint8_t, 4> word{};
  if (!read(word.data(), 4) ||
      word != decltype(word){0, 0, 8, static_cast<std::uint8_t>(dimensions)}) {
    reject(path, "is not an IDX file of bytes in " + std::to_string(dimensions) + " dimensions");
  }
  IdxArray array;
  std::size_t count = 1;
  for (int i = 0; i < dimensions; ++i) {
    if (!read(word.data(), 4)) reject(path, "is cut short in its header");
    array.shape.push_back(std::int64_t{word[0]} << 24 | word[1] << 16 | word[2] << 8 | word[3]);
    count *= array.shape.back();
    if (count > kMostInputBytes) reject(path, "announces more than the limit of 1 GiB");
  }
  array.values.resize(count);
  if (!read(array.values.data(), count)) {
    reject(path, "is cut short: its header announces " + std::to_string(count) + " values");
  }
  if (read(word.data(), 1)) reject(path, "holds more values than its header announces");
  return array;
}
