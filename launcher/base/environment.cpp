#include "launcher/base/environment.h"

#include <unistd.h>

#include <cstdlib>
#include <string_view>

namespace halay::launcher {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Variables environment() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals != std::string::npos) variables.emplace(text.substr(0, equals), *entry + equals + 1);
  }
  return variables;
}

}  // namespace halay::launcher
