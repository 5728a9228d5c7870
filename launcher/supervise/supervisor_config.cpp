#include "launcher/supervise/supervisor_config.h"

#include <cstdlib>

namespace halay::launcher {

std::string SupervisorConfig::write() const {
  return pack({version, ticket.job, ticket.secret, ticket.local_name, ticket.port,
               pack(ticket.addresses), folder, pack(network),
               std::to_string(liveness.limit.count()), std::to_string(start_timeout.count()),
               std::to_string(grace_period.count()), std::to_string(window),
               std::to_string(open_files), sends_input ? "1" : "0", has_caller ? "1" : "0",
               pack(variables), pack(defaults)});
}

SupervisorConfig SupervisorConfig::read(std::string_view text) {
  const StringList words = unpack(text);
  auto word = words.begin();
  const auto next = [&] { return word == words.end() ? std::string() : *word++; };
  const auto number = [&] { return std::strtol(next().c_str(), nullptr, 10); };
  return {.version = next(),
          .ticket = {next(), next(), next(), next(), unpack(next())},
          .folder = next(),
          .network = unpack(next()),
          .liveness = {Duration(number())},
          .start_timeout = Duration(number()),
          .grace_period = Duration(number()),
          .window = number(),
          .open_files = number(),
          .sends_input = next() == "1",
          .has_caller = next() == "1",
          .variables = unpack(next()),
          .defaults = unpack(next())};
}

}  // namespace halay::launcher
