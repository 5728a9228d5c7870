#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

namespace halay::detail {

/// How a tensor is held, which decides what may be done if it cannot take new values in place.
enum class Holding : std::uint8_t {
  Variable,    ///< By the user, who may have pointed it at memory that is no part of the state.
  Owned,       ///< By one object alone, so it may be replaced.
  Registered,  ///< By a module and by others, so it can only get new memory.
};

/// Is led through all parts of a state, always in the same order. So one function for each kind of
/// object serves to save, restore, send and receive it. A walker that loads changes what it is
/// shown.
class Walker {
 public:
  virtual ~Walker() = default;

  /// Whether it looks at more than labels and parameters.
  virtual bool has_values() const { return false; }
  virtual bool loads() const { return false; }

  /// Whether it loads another rank's record of the commit that this rank holds too.
  virtual bool loads_same_commit() const { return false; }

  /// The state's structure, which no load can change: a part's name, and a fact about it.
  virtual void label(std::string_view name, std::string_view fact = {},
                     std::int64_t number = 0) = 0;

  /// A tensor that is trained. It has a gradient, and its shape is part of the structure.
  virtual void parameter(const at::Tensor& /*tensor*/) {}

  virtual void bytes(std::span<std::byte> /*bytes*/) {}

  /// It may be undefined. A new one on a GPU goes to that of `neighbour`, if that is on one.
  virtual void tensor(at::Tensor& /*tensor*/, Holding /*holding*/,
                      const at::Tensor& /*neighbour*/) {}

  template <typename... Values>
    requires(std::is_trivially_copyable_v<Values> && ...)
  void values(Values&... each) {
    (bytes(std::as_writable_bytes(std::span(&each, 1))), ...);
  }

  /// Gives what it has loaded, or else `value`.
  template <typename Value>
  Value pass(Value value) {
    values(value);
    return value;
  }

  void text(std::string& text) {
    text.resize(pass(text.size()));
    bytes(std::as_writable_bytes(std::span(text)));
  }

  void tensors(auto& list, Holding holding, const at::Tensor& neighbour) {
    list.resize(pass(list.size()));
    for (at::Tensor& each : list) tensor(each, holding, neighbour);
  }

  /// Whether it has a value, which the caller then walks.
  template <typename Value>
  bool presence(std::optional<Value>& optional) {
    const bool is_present = pass(optional.has_value());
    if (is_present != optional.has_value()) {
      optional = is_present ? std::optional(Value()) : std::nullopt;
    }
    return is_present;
  }
};

/// Leads a walker through some objects.
using Walk = std::function<void(Walker&)>;

}  // namespace halay::detail
