#include "launcher/spawn/mpirun/mpi_args.h"

#include <wordexp.h>

#include <algorithm>

#include "launcher/base/failure.h"
#include "support/text.h"

namespace halay::launcher {
namespace {

bool is_one_of(const std::string& word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

void refuse_if_ours(const std::string& name, const std::string& source) {
  const char* instead = nullptr;
  if (is_one_of(name, {"np", "n", "c"})) instead = "-np";
  if (is_one_of(name, {"H", "host", "hostfile", "machinefile", "app"}))
    instead = "-H or --hostfile";
  if (is_one_of(name, {"output", "output-filename", "merge-stderr-to-stdout", "xml", "xml-file"}))
    instead = "--output-filename or --no-tag-output";
  if (instead == nullptr) return;
  throw Failure(kUsage, concat(source, " cannot hold mpirun's option \"", name,
                               "\"; use halayrun's own ", instead));
}

}  // namespace

StringList split_like_shell(const std::string& text, const std::string& source) {
  std::string line = text;
  std::ranges::replace(line, '\n', ' ');
  wordexp_t result{};
  if (wordexp(line.c_str(), &result, WRDE_NOCMD) != 0) {
    throw Failure(kUsage,
                  source + " has an open quote, a command, or one of |&;<>(){} without quotes");
  }
  StringList words(result.we_wordv, result.we_wordv + result.we_wordc);
  wordfree(&result);
  return words;
}

void MpiArgs::add_export(const std::string& entry) {
  const std::string name = entry.substr(0, entry.find('='));
  exports.insert(name);
  if (name != entry) variables[name] = entry.substr(name.size() + 1);
}

void MpiArgs::add(const std::string& text, const std::string& source) {
  const StringList all = split_like_shell(text, source);
  for (auto word = all.begin(); word != all.end(); ++word) {
    const auto next = [&, option = *word] {
      if (++word != all.end()) return *word;
      throw Failure(kUsage, concat(source, ": ", option, " lacks a value"));
    };
    const std::size_t dashes = std::min(word->find_first_not_of('-'), word->size());
    const std::string rest = word->substr(dashes), name = rest.substr(0, rest.find('='));
    for (const char* sign : {"node", "ppr", "seq", "span", "rankfile", "nolocal", "npersocket"})
      moves_ranks |= lower_case(rest).find(sign) != std::string::npos;
    if (dashes == 0) {
      words.push_back(*word);
      continue;
    }
    refuse_if_ours(name, source);
    moves_ranks |= is_one_of(name, {"N", "rf"});
    if (name == "x") {
      add_export(next());
    } else if (name == "wdir" || name == "wd") {
      folder = next();
    } else if (is_one_of(name, {"mca", "gmca", "omca", "prtemca", "pmixmca"})) {
      const std::string parameter = next(), value = next();
      if (is_one_of(parameter, {"plm_rsh_agent", "plm_ssh_agent", "orte_rsh_agent"})) {
        ssh_agent = value;
      } else if (is_one_of(parameter, {"plm_rsh_args", "plm_ssh_args"})) {
        ssh_args = value;
      } else if (parameter == "mca_base_env_list") {
        for (const std::string& entry : split(value, ";")) add_export(entry);
      } else {
        given.insert(parameter);
        append(words, {"--" + name, parameter, value});
      }
    } else if (name == "timestamp-output") {
      timestamps = true;
    } else if (name != "tag-output") {
      given.insert(name);
      words.push_back(name.size() > 2 ? "--" + rest : *word);  // Open MPI 5 wants two dashes.
    }
  }
}

}  // namespace halay::launcher
