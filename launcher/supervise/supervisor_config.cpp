#include "launcher/supervise/supervisor_config.h"

#include <algorithm>

namespace halay::launcher {

std::string SupervisorConfig::write() const {
  StringList words{version, folder, join(network, " "), has_other_hosts ? "1" : "0",
                   delays_aborts ? "1" : "0"};
  append(words, restored);
  return pack(words);
}

SupervisorConfig SupervisorConfig::read(std::string_view text) {
  StringList words = unpack(text);
  words.resize(std::max<std::size_t>(words.size(), 5));
  return {words[0],        words[1],        split(words[2], " "),
          words[3] == "1", words[4] == "1", {words.begin() + 5, words.end()}};
}

}  // namespace halay::launcher
