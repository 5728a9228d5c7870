#include "examples/data.h"

#include <iconv.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <optional>
#include <stdexcept>
#include <utility>

namespace {

namespace fs = std::filesystem;

[[noreturn]] void reject(const fs::path& path, const std::string& reason) {
  throw std::runtime_error(path.string() + ": " + reason);
}

std::string from_utf16(std::string bytes, const fs::path& path) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-16"),
                                                          iconv_close);
  std::string text(bytes.size() * 2, '\0');
  char *in = bytes.data(), *out = text.data();
  std::size_t in_left = bytes.size(), out_left = text.size();
  if (iconv(converter.get(), &in, &in_left, &out, &out_left) == static_cast<std::size_t>(-1)) {
    reject(path, "starts like UTF-16 text, but is not");
  }
  return text.substr(0, text.size() - out_left);
}

// Empty for a binary file.
std::optional<std::string> read_text_file(const fs::path& path, std::size_t room) {
  std::ifstream file(path, std::ios::binary);
  if (!file) reject(path, "cannot be opened");
  std::string bytes;
  std::array<char, 1 << 16> block{};
  const auto is_utf16 = [&] {
    return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  };
  while (file.read(block.data(), block.size()).gcount() > 0) {
    const std::string_view part(block.data(), file.gcount());
    bytes += part;
    if (!is_utf16() && part.find('\0') != std::string_view::npos) return std::nullopt;
    if (bytes.size() > room) reject(path, "takes the text past the limit of 1 GiB");
  }
  if (is_utf16()) bytes = from_utf16(bytes, path);

  std::string text;
  for (std::size_t i = bytes.starts_with("\xef\xbb\xbf") ? 3 : 0; i < bytes.size(); ++i) {
    if (bytes[i] == '\r' && bytes[i + 1] == '\n') continue;
    text += bytes[i] == '\r' ? '\n' : bytes[i];
  }
  if (!text.empty() && text.back() != '\n') text += '\n';
  return text;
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
    const auto more =
        read_text_file(path, kMostInputBytes - std::min(text.size(), kMostInputBytes));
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
