#include "runtime/transport/endpoint.h"

#include <random>

namespace halay {

std::string random_token() {
  std::random_device random;
  std::string token;
  while (token.size() < 32) {
    for (unsigned bits = random(), digit = 0; digit < 8; ++digit, bits >>= 4) {
      token += "0123456789abcdef"[bits & 15];
    }
  }
  return token;
}

}  // namespace halay
