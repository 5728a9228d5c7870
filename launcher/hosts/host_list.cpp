#include "launcher/hosts/host_list.h"

#include <algorithm>
#include <cctype>

#include "launcher/base/failure.h"
#include "launcher/hosts/network.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

constexpr std::size_t kLongestName = 253;

std::string excerpt(std::string_view text) {
  constexpr std::size_t kShown = 80;
  return quote(text.substr(0, kShown)) + (text.size() > kShown ? "..." : "");
}

int slot_count(std::string_view keyword, std::string_view text) {
  const std::optional<int> count = whole_number(text);
  if (count && *count >= 1 && *count <= kMostSlots) return *count;
  throw Failure(kUsage, concat(keyword, " must be a whole number from 1 to ", kMostSlots, ", not ",
                               excerpt(text)));
}

// "host", "host:2", "::1" or "[::1]:2".
std::pair<std::string, std::optional<int>> name_and_slots(std::string_view word) {
  const std::size_t colon = word.rfind(':');
  const bool has_slots = colon != std::string::npos && colon > 0 &&
                         (word.find(':') == colon || word[colon - 1] == ']');
  if (!has_slots) return {host_name(word), std::nullopt};
  std::string name = host_name(word.substr(0, colon));
  return {std::move(name), slot_count("the number of slots", word.substr(colon + 1))};
}

// Splits a line into words, without its comment. Each '=' is a word of its own.
StringList tokenize(std::string_view line) {
  std::string spaced;
  for (line = line.substr(0, line.find('#')); !line.empty(); line.remove_prefix(1)) {
    if (line.starts_with("\xC2\xA0")) {  // A no-break space, as from a web page.
      line.remove_prefix(1);
      spaced += ' ';
    } else if (line.front() == '=') {
      spaced += " = ";
    } else {
      spaced += line.front();
    }
  }
  return split(spaced, " \t\f\v");
}

Host parse_line(const StringList& words, int default_slots) {
  if (words.size() > 1 && words[1] == "=") throw Failure(kUsage, "the host's name must come first");
  auto [name, slots] = name_and_slots(words[0]);
  std::optional<int> most;
  for (std::size_t i = 1; i < words.size(); i += 3) {
    std::string keyword = lower_case(words[i]);
    std::ranges::replace(keyword, '-', '_');
    // All of Open MPI's spellings.
    const bool is_slots = keyword == "slots" || keyword == "count" || keyword == "cpu";
    if (!is_slots && keyword != "max_slots" && keyword != "slots_max") {
      throw Failure(kUsage, concat("expected slots=N or max_slots=N, not ", excerpt(words[i]),
                                   "; a line holds one host"));
    }
    if (i + 2 >= words.size() || words[i + 1] != "=")
      throw Failure(kUsage, concat(keyword, " needs a number, as in ", keyword, "=2"));
    std::optional<int>& count = is_slots ? slots : most;
    if (count) throw Failure(kUsage, concat(is_slots ? "slots" : "max_slots", " is given twice"));
    count = slot_count(keyword, words[i + 2]);
  }
  if (slots && most && *slots > *most)
    throw Failure(kUsage, concat("slots=", *slots, " is more than max_slots=", *most));
  return {std::move(name), slots.value_or(most.value_or(default_slots))};
}

}  // namespace

std::string host_name(std::string_view text) {
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (bracketed || text.find(':') != std::string::npos) {
    const auto address = parse_address(bracketed ? text.substr(1, text.size() - 2) : text);
    if (address && address->is_ipv6) return address->text();
    throw Failure(kUsage, excerpt(text) + " is no host:slots and no IPv6 address, as in [::1]:2");
  }
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '_' || c == '-';
  };
  if (!text.empty() && text.size() <= kLongestName && text.front() != '-' && text.front() != '.' &&
      std::ranges::all_of(text, is_allowed)) {
    return std::string(text);
  }
  throw Failure(
      kUsage, concat(excerpt(text), " is no host name: ",
                     text.find('@') != std::string::npos
                         ? "give the user in ~/.ssh/config"
                         : "that has up to 253 letters, digits, '.', '_' and '-', and starts with "
                           "neither '-' nor '.'"));
}

std::vector<Host> parse_host_list(const std::string& list) {
  std::vector<Host> hosts;
  try {
    for (const std::string& entry : split(list, ", \t\r\n")) {
      auto [name, slots] = name_and_slots(entry);
      hosts.push_back({std::move(name), slots.value_or(1)});
    }
  } catch (const Failure& failure) {
    throw Failure(kUsage, concat("-H: ", failure.what()));
  }
  if (hosts.empty()) throw Failure(kUsage, "-H names no host; try -H node1:4,node2:4");
  return hosts;
}

std::vector<Host> parse_host_lines(std::string_view text, const std::string& place,
                                   int default_slots) {
  std::vector<Host> hosts;
  for (int number = 1; !text.empty(); ++number) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    try {
      if (const StringList words = tokenize(line); !words.empty())
        hosts.push_back(parse_line(words, default_slots));
    } catch (const Failure& failure) {
      throw Failure(kUsage, concat(place, number, ": ", failure.what()));
    }
  }
  return hosts;
}

std::vector<Host> parse_hostfile(std::string_view text, const std::string& path) {
  std::vector<Host> hosts = parse_host_lines(text, path + ':', /*default_slots=*/1);
  if (hosts.empty()) throw Failure(kUsage, path + " names no host; try a line \"node1 slots=4\"");
  return hosts;
}

}  // namespace halay::launcher
