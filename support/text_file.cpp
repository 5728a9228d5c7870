#include "support/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <string_view>
#include <system_error>
#include <utility>

#include "support/text.h"

namespace halay {
namespace {

using Cause = TextFileError::Cause;

constexpr const char* kNotText = "it is not text in UTF-8, or in UTF-16 with a byte order mark";

[[noreturn]] void throw_unreadable() {
  throw TextFileError(Cause::Unreadable, std::generic_category().message(errno));
}

bool has_utf16_mark(std::string_view bytes) {
  return bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF");
}

void refuse_binary(std::string_view bytes) {
  if (bytes.find('\0') != std::string_view::npos) throw TextFileError(Cause::Binary, kNotText);
}

// Reads in blocks, so that a large binary file is refused after its first one.
std::string read_bytes(const std::filesystem::path& path, std::size_t most_bytes) {
  constexpr std::size_t kBlockBytes = std::size_t{64} << 10;
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw_unreadable();
  std::string bytes;
  std::string block(kBlockBytes, '\0');
  while (std::feof(file.get()) == 0) {
    block.resize(std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ferror(file.get()) != 0) throw_unreadable();
    bytes += block;
    if (!has_utf16_mark(bytes)) refuse_binary(block);
    if (bytes.size() > most_bytes) {
      throw TextFileError(Cause::TooLarge,
                          concat("it is larger than the limit of ", most_bytes >> 20, " MiB"));
    }
  }
  return bytes;
}

// iconv takes the byte order from the mark, and drops the mark.
std::string utf16_to_utf8(std::string bytes) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) throw_unreadable();
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  if (in_left > 0) throw TextFileError(Cause::BadUtf16, kNotText);
  text.resize(text.size() - out_left);
  return text;
}

std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  result.append(text);
  return result;
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path, std::size_t most_bytes) {
  return decode_text(read_bytes(path, most_bytes));
}

std::string decode_text(std::string bytes) {
  std::string text = has_utf16_mark(bytes) ? utf16_to_utf8(std::move(bytes)) : std::move(bytes);
  refuse_binary(text);
  text = replace_all(text, "\xEF\xBB\xBF", "");  // Files that were joined have several marks.
  text = replace_all(text, "\r\n", "\n");
  std::ranges::replace(text, '\r', '\n');
  if (text.ends_with('\x1A')) text.pop_back();  // The end-of-file sign of DOS.
  return text;
}

}  // namespace halay
