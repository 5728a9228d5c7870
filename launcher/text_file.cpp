#include "launcher/text_file.h"

#include <iconv.h>

#include <cstdint>
#include <cstdio>
#include <memory>

#include "launcher/command.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

std::optional<std::string> from_utf16(std::string bytes) {
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return std::nullopt;
  std::string text(2 * bytes.size(), '\0');
  char *in = bytes.data(), *out = text.data();
  std::size_t left = bytes.size(), room = text.size();
  iconv(converter, &in, &left, &out, &room);
  iconv_close(converter);
  if (left > 0) return std::nullopt;
  return text.substr(0, text.size() - room);
}

}  // namespace

std::string read_text(const std::string& path, const std::string& kind) {
  const auto failure = [&](const std::string& reason) {
    return Failure(kUsage, concat("cannot read the ", kind, ' ', quote(path), ": ", reason));
  };
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) throw failure(system_reason());
  std::optional<std::string> bytes(std::in_place, kMostFileBytes + 1, '\0');
  bytes->resize(std::fread(bytes->data(), 1, bytes->size(), file.get()));
  if (std::ferror(file.get()) != 0) throw failure(system_reason());
  if (bytes->size() > kMostFileBytes) throw failure("it is larger than the limit of 1 MiB");
  if (bytes->starts_with("\xFF\xFE") || bytes->starts_with("\xFE\xFF")) bytes = from_utf16(*bytes);
  if (!bytes || bytes->find('\0') != std::string::npos)
    throw failure("it is not text in UTF-8, or in UTF-16 with a byte order mark");

  std::string text;
  for (std::string_view rest = *bytes; !rest.empty();) {
    std::size_t length = 1;
    if (rest.starts_with("\xEF\xBB\xBF")) {
      length = 3;  // Not only at the start, since files get joined.
    } else if (!rest.starts_with("\r\n") && rest != "\x1A") {
      text += rest.front() == '\r' ? '\n' : rest.front();
    }
    rest.remove_prefix(length);
  }
  return text;
}

}  // namespace halay::launcher
