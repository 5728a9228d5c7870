#pragma once

// Advice names Halay's calls as the user's program spells them.

#include <string>
#include <string_view>

namespace halay {

enum class Language { Cpp, Python };

/// That of this process's program: C++, unless a binding has set another.
Language program_language();
void set_program_language(Language language);

/// "c++" or "python".
std::string_view name_of(Language language);

/// "halay::join()" or "hvd.join()", for "join()".
std::string spell(Language language, std::string_view name);

/// What to do when one rank leaves the loop before the others.
std::string advise_on_early_stop(Language language, std::string_view line_break);

/// The same for torch.distributed, whose ops have no names.
std::string advise_on_call_order(std::string_view line_break);

}  // namespace halay
