#pragma once

#include <halay/error.h>

namespace halay::detail {

/// For a language binding. The translator throws the binding's own exception in the place of an
/// Error, of which only the text would get through the dispatcher's callers and autograd.
void set_error_translator(void (*translator)(const Error&));

/// Calls that translator, if there is one.
void translate_error(const Error& error);

}  // namespace halay::detail
