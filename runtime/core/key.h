#pragma once

// Each process set has names of its own. A key is a name and its set as one string, which is all
// that tables, caches and reports need to tell ops apart.

#include <halay/types.h>

#include <charconv>
#include <string>
#include <string_view>

namespace halay {

/// Whether the name is its own key, as nearly all of the global set's are.
inline bool is_own_key(int set, std::string_view name) {
  return set == 0 && !name.starts_with('\0');
}

inline std::string key_of(int set, std::string_view name) {
  if (is_own_key(set, name)) return std::string(name);
  return ('\0' + std::to_string(set) + ':').append(name);
}

inline int set_in(std::string_view key) {
  int set = 0;
  if (key.starts_with('\0')) std::from_chars(key.data() + 1, key.data() + key.size(), set);
  return set;
}

inline std::string_view name_in(std::string_view key) {
  return key.starts_with('\0') ? key.substr(key.find(':') + 1) : key;
}

inline std::string format_op(Collective collective, std::string_view key) {
  return format_op(collective, name_in(key), set_in(key));
}

/// How messages and the timeline call an op.
inline std::string_view shown_name(std::string_view key, const Signature& signature) {
  return signature.origin.place.empty() ? name_in(key) : signature.origin.place;
}

inline std::string format_op(std::string_view key, const Signature& signature) {
  return format_op(signature.collective, shown_name(key, signature), set_in(key));
}

}  // namespace halay
