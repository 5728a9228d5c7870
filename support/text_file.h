#pragma once

#include <cstddef>
#include <filesystem>
#include <stdexcept>
#include <string>

namespace halay {

/// Why a file cannot be read as text. The message does not name the file.
struct TextFileError : std::runtime_error {
  enum class Cause { Unreadable, TooLarge, Binary, BadUtf16 };

  TextFileError(Cause cause, const std::string& message)
      : std::runtime_error(message), cause(cause) {}

  Cause cause;
};

/// The text of a file, with "\n" for each line end and without byte order marks. UTF-16 with a mark
/// becomes UTF-8, and other bytes stay as they are. Throws TextFileError, also if the file has more
/// than `most_bytes`.
std::string read_text_file(const std::filesystem::path& path, std::size_t most_bytes);

/// The same for bytes from elsewhere, such as a program's output.
std::string decode_text(std::string bytes);

}  // namespace halay
