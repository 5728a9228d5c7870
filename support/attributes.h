#pragma once

// Inlines all that a function calls. That takes a tenth off a small op, but a build with a
// sanitizer, which is not timed, would take minutes to compile it.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define HALAY_FLATTEN
#else
#define HALAY_FLATTEN [[gnu::flatten]]
#endif
