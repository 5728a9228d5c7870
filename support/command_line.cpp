#include "support/command_line.h"

#include <argp.h>
#include <getopt.h>

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <set>
#include <sstream>

namespace halay::cli {
namespace {

constexpr int kOperand = 1;     // What getopt_long returns for one.
constexpr int kFirstKey = 256;  // The keys below are letters.
constexpr int kLastGroup = -1;  // For argp.

// Without the empty ones.
Words comma_separated(const std::string& text) {
  Words parts;
  std::istringstream in(text);
  for (std::string part; std::getline(in, part, ',');) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

std::string joined(const Words& words, const char* separator) {
  std::string text;
  for (const std::string& word : words) text += (text.empty() ? "" : separator) + word;
  return text;
}

// An option, with its names taken apart.
struct Entry {
  Option option;
  std::string group;
  Words long_names{};      // Without their dashes.
  Words one_dash_names{};  // With theirs.

  std::string name() const { return "--" + long_names.front(); }
  bool takes_value() const { return !option.target.label.empty(); }
};

struct Use {
  const Entry* entry;
  std::string value;
};

std::vector<Entry> entries_of(const Program& program) {
  std::vector<Entry> entries;
  for (const Group& group : program.groups) {
    for (const Option& option : group.options) entries.push_back({option, group.title});
  }
  entries.push_back({{"-h,--help", {}, "Print this help"}, ""});
  if (!program.version.empty()) entries.push_back({{"-v,--version", {}, "Print the version"}, ""});
  for (Entry& entry : entries) {
    for (const std::string& name : comma_separated(entry.option.names)) {
      if (name.starts_with("--")) {
        entry.long_names.push_back(name.substr(2));
      } else {
        entry.one_dash_names.push_back(name);
      }
    }
  }
  return entries;
}

std::string help_for(const Program& program, const std::vector<Entry>& entries) {
  std::set<std::string> texts;
  const auto keep = [&](const std::string& text) {
    return text.empty() ? nullptr : texts.insert(text).first->c_str();
  };
  std::vector<argp_option> rows;
  std::string group;
  for (const Entry& entry : entries) {
    const Option& option = entry.option;
    if (option.help.empty()) continue;
    if (entry.group != group && !entry.group.empty())
      rows.push_back({nullptr, 0, nullptr, 0, keep(entry.group + ':'), 0});
    group = entry.group;
    int letter = 0;
    Words sentences{option.help};
    for (const std::string& name : entry.one_dash_names) {
      if (name.size() == 2) {
        letter = static_cast<unsigned char>(name[1]);
      } else {
        sentences.insert(sentences.begin(), "Or " + name);
      }
    }
    if (!option.target.note.empty()) sentences.push_back(option.target.note);
    if (option.required) sentences.emplace_back("Required");
    rows.push_back({keep(entry.long_names.front()), letter, keep(option.target.label), 0,
                    keep(joined(sentences, ". ")), group.empty() ? kLastGroup : 0});
  }
  rows.emplace_back();
  argp parser{};
  parser.options = rows.data();
  parser.args_doc = keep(program.operands.label);
  parser.doc = keep(program.description + (program.footer.empty() ? "" : '\v' + program.footer));

  char* text = nullptr;
  std::size_t size = 0;
  std::FILE* stream = open_memstream(&text, &size);
  if (stream == nullptr) throw std::bad_alloc();
  std::string name = program.name;
  argp_help(&parser, stream, ARGP_HELP_SHORT_USAGE | ARGP_HELP_DOC | ARGP_HELP_LONG, name.data());
  const bool is_whole = std::fclose(stream) == 0;
  const std::unique_ptr<char, void (*)(void*)> owner(text, std::free);
  if (!is_whole) throw std::bad_alloc();
  // After a line that is exactly full, argp adds one of blanks.
  std::string help;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (line.empty() || line.find_first_not_of(' ') != std::string::npos) help += line + '\n';
  }
  return help;
}

// getopt_long would only print this itself, and so on every rank.
std::string why_unknown(const std::vector<Entry>& entries, const std::string& name) {
  Words fits;
  for (const Entry& entry : entries) {
    const auto fit = std::ranges::find_if(entry.long_names, [&](const std::string& full) {
      return name.size() > 2 && ("--" + full).starts_with(name);
    });
    if (fit != entry.long_names.end()) fits.push_back("--" + *fit);
  }
  std::ranges::sort(fits);
  return fits.empty() ? "unknown option " + name : name + " could be " + joined(fits, " or ");
}

// The entries as getopt_long wants them.
struct Table {
  Table(const std::vector<Entry>& entries, bool stops_at_operand)
      : letters(stops_at_operand ? "+:" : "-:") {
    int key = kFirstKey;
    for (const Entry& entry : entries) {
      const int argument = entry.takes_value() ? required_argument : no_argument;
      for (const std::string& name : entry.long_names)
        options.push_back({name.c_str(), argument, nullptr, key});
      by_key[key++] = &entry;
      for (const std::string& name : entry.one_dash_names) {
        long_name_of[name] = entry.name();
        if (name.size() > 2 || !entry.takes_value()) continue;
        letters += {name[1], ':'};  // For -p2222.
        by_key[name[1]] = &entry;
      }
    }
    options.emplace_back();
  }

  std::string letters;
  std::vector<option> options;
  std::map<int, const Entry*> by_key;
  std::map<std::string, std::string> long_name_of;
};

// Whether `word` is one of the table's options, or their end.
bool is_option(const Table& table, const std::string& word) {
  const std::string name = word.substr(0, word.find('='));
  if (word == "--" || table.long_name_of.contains(name)) return true;
  return name.size() > 2 && std::ranges::any_of(table.options, [&](const option& known) {
           return known.name != nullptr && concat("--", known.name).starts_with(name);
         });
}

// Returns the options among `words`, and stores the operands.
std::vector<Use> scan(const Program& program, const std::vector<Entry>& entries, Words words) {
  const Table table(entries, program.operands.end_options);
  words.insert(words.begin(), program.name);
  const int count = static_cast<int>(words.size());
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  std::vector<Use> uses;
  const auto take_operand = [&](const std::string& word) {
    if (program.operands.words != nullptr) {
      program.operands.words->push_back(word);
    } else if (!uses.empty() && uses.back().entry->option.target.clear) {
      uses.push_back({uses.back().entry, word});
    } else {
      throw UsageError(quote(word) + " belongs to no option");
    }
  };
  optind = 0;  // Makes glibc forget an earlier command line.
  int next = 1;
  for (; next < count; next = optind) {
    // getopt_long_only would know -np, but it also takes -host for -hostfile, and it calls
    // a short form ambiguous that fits two names of one option.
    const std::string typed = words[next].substr(0, words[next].find('='));
    if (table.long_name_of.contains(typed)) {
      words[next].replace(0, typed.size(), table.long_name_of.at(typed));
      argv[next] = words[next].data();
    }
    const int key =
        getopt_long(count, argv.data(), table.letters.c_str(), table.options.data(), nullptr);
    if (key == -1) {
      next = optind;
      break;
    }
    if (key == ':') throw UsageError(typed + " needs a value");
    if (key == '?' && optopt >= kFirstKey)
      throw UsageError(table.by_key.at(optopt)->name() + " takes no value");
    if (key == '?') throw UsageError(why_unknown(entries, typed));
    if (key == kOperand) {
      take_operand(optarg);
      continue;
    }
    Use use{table.by_key.at(key), optarg != nullptr ? optarg : ""};
    const bool is_next_word = optarg == argv[optind - 1];
    if (is_next_word && !use.entry->option.takes_options && is_option(table, use.value)) {
      throw UsageError(concat(typed, " needs a value, but ", use.value,
                              " is an option. If that is the value, write ", use.entry->name(), '=',
                              use.value));
    }
    if (use.entry->option.takes_pair && use.value.find_first_of(", ") == std::string::npos) {
      if (optind == count || words[optind].find_first_not_of("0123456789.") != std::string::npos)
        throw UsageError(concat(typed, " needs two numbers: ", use.entry->option.target.label));
      use.value += ',' + words[optind++];
    }
    uses.push_back(use);
  }
  std::for_each(words.begin() + next, words.end(), take_operand);
  return uses;
}

void apply(const Use& use, bool is_first) try {
  const Target& target = use.entry->option.target;
  if (!target.clear) {
    target.take(use.value);
    return;
  }
  const Words items = comma_separated(use.value);
  if (items.empty()) throw UsageError(quote(use.value) + " is an empty list");
  if (is_first) target.clear();
  std::ranges::for_each(items, target.take);
} catch (const UsageError& error) {
  throw UsageError(use.entry->name() + ": " + error.what());
}

void check_combination(const Entry& entry, const std::set<std::string>& given) {
  const Option& option = entry.option;
  const auto is_given = [&](const std::string& name) { return given.contains(name); };
  if (!is_given(entry.name())) {
    if (option.required) throw UsageError(entry.name() + " is required");
    return;
  }
  const auto rival = std::ranges::find_if(option.excludes, is_given);
  if (rival != option.excludes.end()) throw UsageError(entry.name() + " excludes " + *rival);
  if (!option.needs.empty() && std::ranges::none_of(option.needs, is_given))
    throw UsageError(entry.name() + " needs " + joined(option.needs, " or "));
}

template <typename Text>
Target choice_of(Text& target, const Words& names, const std::string& initial) {
  const std::string all = joined(names, ", ");
  Target result = store(target, "NAME", [names, all](const std::string& word) {
    if (std::ranges::find(names, word) != names.end()) return word;
    throw UsageError(quote(word) + " is not one of " + all);
  });
  result.note = "Choices: " + all + ". Default: " + initial;
  return result;
}

// 1000 for "kB" or "k", and 1024 for "KiB" or "Ki", in any case. 0 for an unknown unit.
std::size_t bytes_in(std::string unit) {
  for (char& c : unit) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (unit.ends_with('b')) unit.pop_back();
  if (unit.empty()) return 1;
  std::size_t decimal = 1, binary = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    decimal *= 1000;
    binary *= 1024;
    if (unit == prefix) return decimal;
    if (unit == prefix + 'i') return binary;
  }
  return 0;
}

}  // namespace

Result parse(const Program& program, Words arguments) try {
  const std::vector<Entry> entries = entries_of(program);
  const std::vector<Use> uses = scan(program, entries, std::move(arguments));
  for (const Use& use : uses) {
    if (use.entry->name() == "--help") return {{}, help_for(program, entries)};
    if (use.entry->name() == "--version") return {{}, program.name + ' ' + program.version + '\n'};
  }
  Result result;
  std::set<std::string> given;
  for (const Use& use : uses) {
    apply(use, given.insert(use.entry->name()).second);
    result.given.push_back({use.entry->name(), use.entry->group});
  }
  for (const Entry& entry : entries) check_combination(entry, given);
  return result;
} catch (const UsageError& error) {
  throw UsageError(concat(error.what(), "; see ", program.name, " --help"));
}

Target flag(bool& target) {
  return {"", [&target](const std::string& /*word*/) { target = true; }};
}

Target choice(std::string& target, const Words& names) {
  return choice_of(target, names, target);
}

Target choice(Words& target, const Words& names) {
  return choice_of(target, names, joined(target, ","));
}

Target sizes(std::vector<std::size_t>& target, std::size_t most) {
  return store(target, "SIZE", [most](const std::string& word) {
    const std::size_t digits = std::min(word.find_first_not_of("0123456789"), word.size());
    const std::size_t blanks = std::min(word.find_first_not_of(' ', digits), word.size());
    const std::size_t unit = bytes_in(word.substr(blanks));
    if (digits == 0 || unit == 0)
      throw UsageError(quote(word) + " is not a size such as 4, 64KiB or 256MB");
    std::size_t count = 0;
    if (read_number(word.substr(0, digits), count) && count > 0 && count <= most / unit)
      return count * unit;
    throw UsageError(concat(quote(word), " is not in range 1 to ", most, " bytes"));
  });
}

}  // namespace halay::cli
