#pragma once

#include <map>
#include <string>

namespace halay::report {

/// An op's name, taken apart.
struct OpName {
  std::string plain;      ///< Without the suffix that tells its optimizer from others.
  std::string optimizer;  ///< Empty for the user's own ops, and if the job has one nameless one.
};

/// Which optimizer owns which ops.
class OptimizerNames {
 public:
  void add(std::string_view suffix, std::string_view name);

  OpName split(std::string_view op) const;

 private:
  std::string name_for(std::string_view suffix) const;

  struct Entry {
    std::string name;
    std::size_t position;
  };
  std::map<std::string, Entry, std::less<>> by_suffix_;
};

}  // namespace halay::report
