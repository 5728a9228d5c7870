#include "launcher/base/failure.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "launcher/base/descriptor.h"

namespace halay::launcher {

int code_of(const std::exception& error) {
  const auto* failure = dynamic_cast<const Failure*>(&error);
  return failure != nullptr ? failure->code : EXIT_FAILURE;
}

std::string system_reason() {
  return std::generic_category().message(errno);
}

void tell_user(const std::string& message) {
  write_all(STDERR_FILENO, "halayrun: " + message + '\n');
}

}  // namespace halay::launcher
