#pragma once

// LibTorch offers no way to some state that must be kept, or only one that allocates. An explicit
// instantiation may name a private member, and this passes its pointer on. A LibTorch that has
// renamed the member fails to compile.

// Defines NAME(object), which is `object.MEMBER`. Use it inside an unnamed namespace.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define HALAY_EXPOSE_MEMBER(NAME, CLASS, MEMBER, ...)                   \
  __VA_ARGS__& NAME(CLASS& object);                                     \
  template <auto Pointer>                                               \
  struct NAME##_access {                                                \
    friend __VA_ARGS__& NAME(CLASS& object) { return object.*Pointer; } \
  };                                                                    \
  template struct NAME##_access<&CLASS::MEMBER>
// NOLINTEND(bugprone-macro-parentheses)
