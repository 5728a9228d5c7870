#include "launcher/spawn/mpirun/messages.h"

#include <algorithm>
#include <sstream>
#include <utility>

namespace halay::launcher {
namespace {

// Open MPI's versions break the same sentence at different places.
std::string on_one_line(const std::string& text) {
  std::istringstream words(text);
  std::string line;
  for (std::string word; words >> word;) line += word + ' ';
  return line;
}

// The word after the last of `marks`, which stand in this order.
std::string word_after(const std::string& text, std::initializer_list<std::string_view> marks,
                       const char* ends = " ") {
  std::size_t at = 0;
  for (const std::string_view mark : marks) {
    at = text.find(mark, at);
    if (at == std::string::npos) return {};
    at += mark.size();
  }
  at = std::min(text.find_first_not_of(": ", at), text.size());
  std::string word = text.substr(at, text.find_first_of(ends, at) - at);
  if (word.ends_with('.')) word.pop_back();
  return word;
}

SpawnerMessage parse_message(const std::string& block) {
  const std::string text = on_one_line(block);
  const auto has = [&](std::string_view part) { return text.find(part) != std::string::npos; };
  const auto number_after = [&](std::initializer_list<std::string_view> marks) {
    return whole_number(word_after(text, marks));
  };
  SpawnerMessage message{block};
  message.is_redundant = has("exited with non-zero status") ||
                         has("Primary job terminated normally") ||
                         has("unexpectedly disconnected") || has("Warning: setpgid(");
  // Which of these comes depends on whether the daemon's connection or its ssh ends first.
  message.lost_host = has("Daemon exit status") ? word_after(text, {"Remote host"})
                                                : word_after(text, {"Remote daemon", " on node"});
  message.lacks_daemon = has("unable to reliably start");
  // The first line has the rank within the communicator. Only 5 adds "Proc: [[job],RANK]".
  auto aborted = whole_number(word_after(text, {"MPI_ABORT was invoked", "Proc:", "],"}, "]"));
  if (has("in communicator MPI_COMM_WORLD"))
    aborted = number_after({"MPI_ABORT was invoked on rank"});
  if (aborted) message.aborted = {*aborted, number_after({"MPI_ABORT", "rrorcode"}).value_or(0)};
  // mpirun's own exit code for these can look like a rank's signal.
  if (const auto rank = number_after({"attempting to start process rank"}))
    message.unstarted = {*rank, has("could not access") ? 126 : 1};
  if (const auto rank = whole_number(word_after(text, {"first reported for process", "rank"}, ";")))
    message.unstarted = {*rank, 127};
  return message;
}

}  // namespace

std::vector<SpawnerMessage> MpirunMessageParser::take(std::string_view bytes) {
  // Open MPI 5 prints the zero that ends some of its texts, before the next one's dashes.
  std::ranges::remove_copy(bytes, std::back_inserter(unread_), '\0');
  std::vector<SpawnerMessage> messages;
  for (const std::string& line : take_lines(unread_)) {
    const bool is_rule = line.size() >= 20 && line.find_first_not_of('-') == std::string::npos;
    const bool was_open = !block_.empty();
    block_ += line + '\n';
    if (is_rule == was_open) messages.push_back(parse_message(std::exchange(block_, {})));
  }
  return messages;
}

std::vector<SpawnerMessage> MpirunMessageParser::flush(bool is_over) {
  if (is_over && !unread_.empty()) block_ += std::exchange(unread_, {}) + '\n';
  if (block_.empty()) return {};
  return {parse_message(std::exchange(block_, {}))};
}

}  // namespace halay::launcher
