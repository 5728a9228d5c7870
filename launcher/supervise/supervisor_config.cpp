#include "launcher/supervise/supervisor_config.h"

#include <algorithm>

namespace halay::launcher {

std::string SupervisorConfig::write() const {
  StringList words{version,
                   folder,
                   join(network, " "),
                   has_other_hosts ? "1" : "0",
                   delays_aborts ? "1" : "0",
                   std::to_string(heartbeat / std::chrono::milliseconds(1))};
  append(words, restored);
  return pack(words);
}

SupervisorConfig SupervisorConfig::read(std::string_view text) {
  StringList words = unpack(text);
  words.resize(std::max<std::size_t>(words.size(), 6));
  return {.version = words[0],
          .folder = words[1],
          .network = split(words[2], " "),
          .has_other_hosts = words[3] == "1",
          .delays_aborts = words[4] == "1",
          .heartbeat = std::chrono::milliseconds(whole_number(words[5]).value_or(3000)),
          .restored = {words.begin() + 6, words.end()}};
}

}  // namespace halay::launcher
