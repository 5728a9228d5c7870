#include "timeline/report/summary/optimizer_names.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "support/text.h"

namespace halay::report {
namespace {

constexpr std::size_t kMostOptimizers = 1000, kLongestOptimizerName = 256;

std::string ordinal(std::size_t number) {
  const std::array endings{"th", "st", "nd", "rd"};
  const bool is_regular = number % 10 > 3 || number % 100 / 10 == 1;
  return concat(number, endings[is_regular ? 0 : number % 10]);
}

}  // namespace

void OptimizerNames::add(std::string_view suffix, std::string_view name) {
  if (by_suffix_.size() == kMostOptimizers || suffix.size() > kLongestOptimizerName) return;
  by_suffix_.emplace(suffix,
                     Entry{std::string(name.substr(0, kLongestOptimizerName)), by_suffix_.size()});
}

// Those of one name go by the order of their first steps.
std::string OptimizerNames::name_for(std::string_view suffix) const {
  const Entry& own = by_suffix_.find(suffix)->second;
  std::size_t alike = 0, earlier = 0;
  for (const auto& [key, other] : by_suffix_) {
    if (other.name != own.name) continue;
    ++alike;
    if (other.position < own.position) ++earlier;
  }
  return alike == 1 ? own.name : concat(ordinal(earlier + 1), ' ', own.name);
}

OpName OptimizerNames::split(std::string_view op) const {
  if (!op.starts_with("optimizer.") && !op.starts_with("grad.")) return {std::string(op), {}};
  // A sparse gradient's name goes on after the suffix.
  const std::size_t sparse = op.rfind(".sparse");
  const bool is_sparse = sparse != std::string_view::npos && op.find('#', sparse) == op.npos &&
                         !by_suffix_.contains(op.substr(std::min(op.find('#'), sparse)));
  const std::string_view stem = is_sparse ? op.substr(0, sparse) : op;
  const auto without = [&](std::size_t at) {
    return concat(stem.substr(0, at), op.substr(stem.size()));
  };
  for (std::size_t at = stem.find('#'); at != stem.npos; at = stem.find('#', at + 1)) {
    if (by_suffix_.contains(stem.substr(at))) return {without(at), name_for(stem.substr(at))};
  }
  if (by_suffix_.size() > 1 && by_suffix_.contains("")) return {std::string(op), name_for("")};

  // The trace does not name its optimizers, but the suffix holds a number or the option `name`.
  const std::size_t at = stem.find('#');
  if (!by_suffix_.empty() || at == stem.npos) return {std::string(op), {}};
  const std::string_view suffix = stem.substr(at + 1);
  std::size_t number = 0;
  const char* end = std::from_chars(suffix.data(), suffix.data() + suffix.size(), number).ptr;
  const bool is_number = number > 0 && end == suffix.data() + suffix.size();
  return {without(at), is_number ? ordinal(number) + " optimizer" : std::string(suffix)};
}

}  // namespace halay::report
