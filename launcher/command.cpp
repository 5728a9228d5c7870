#include "launcher/command.h"

#include <unistd.h>

#include <cctype>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <system_error>

namespace halay::launcher {
namespace {

bool is_program(const std::string& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
}

}  // namespace

std::string find_program(const std::string& program) {
  if (program.find('/') != std::string::npos) {
    if (is_program(program)) return program;
    if (access(program.c_str(), F_OK) == 0)
      throw Failure(126, program + " is not an executable file");
    throw Failure(127, program + ": no such program");
  }
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::string candidate = (folder.empty() ? "." : folder) + '/' + program;
    if (is_program(candidate)) return candidate;
  }
  if (is_program(program)) return "./" + program;  // As mpirun does.
  throw Failure(127, program + ": no such program on PATH");
}

void execute(Command command) {
  const std::string path = find_program(command.front());
  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  execvp(path.c_str(), words.data());
  throw Failure(126, "cannot run " + path + ": " + std::generic_category().message(errno));
}

std::string encode(const std::string& word) {
  constexpr std::string_view kHex = "0123456789ABCDEF", kPlain = "./_-";
  std::string out = "+";
  for (const char c : word) {
    const auto byte = static_cast<unsigned char>(c);
    if (std::isalnum(byte) != 0 || kPlain.find(c) != std::string_view::npos) {
      out += c;
    } else {
      out += {'%', kHex[byte >> 4], kHex[byte & 15]};
    }
  }
  return out;
}

std::string decode(const std::string& word) {
  std::string out;
  for (std::size_t i = 1; i < word.size(); ++i) {
    if (word[i] == '%') {
      out += static_cast<char>(std::stoi(word.substr(i + 1, 2), nullptr, 16));
      i += 2;
    } else {
      out += word[i];
    }
  }
  return out;
}

}  // namespace halay::launcher
