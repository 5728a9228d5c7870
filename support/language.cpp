#include "support/language.h"

#include <atomic>

#include "support/text.h"

namespace halay {
namespace {

std::atomic<Language> language_of_program = Language::Cpp;

}  // namespace

Language program_language() {
  return language_of_program;
}

void set_program_language(Language language) {
  language_of_program = language;
}

std::string_view name_of(Language language) {
  return language == Language::Python ? "python" : "c++";
}

std::string spell(Language language, std::string_view name) {
  return concat(language == Language::Python ? "hvd." : "halay::", name);
}

// join() alone would let the other ranks train on after an early stop.
std::string advise_on_early_stop(Language language, std::string_view line_break) {
  return concat("If ranks run different numbers of steps, all must call ",
                spell(language, "join()"), " after the loop.", line_break,
                "If one rank decides to stop early, all must share that decision before they "
                "break:",
                line_break,
                language == Language::Python
                    ? "stop = any(hvd.allgather_object(stop))"
                    : "stop = halay::allreduce(int{stop}, {.op = halay::Max}) > 0;");
}

std::string advise_on_call_order(std::string_view line_break) {
  return concat(
      "All ranks of a group must make the same calls in the same order. Look for a call under",
      line_break,
      "\"if rank == 0\", a rank that has failed, or ranks with different numbers of batches.");
}

}  // namespace halay
