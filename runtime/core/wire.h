#pragma once

#include <halay/error.h>
#include <halay/types.h>

#include <bit>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace halay {

/// Bytes for one rank. Messages between two ranks must arrive whole and in order.
struct Message {
  int to;
  std::string bytes;
};

inline constexpr auto kBitsOfOne = std::bit_cast<std::uint64_t>(1.0);

/// Appends values to a message. Numbers take one byte for each seven bits.
class Writer {
 public:
  template <typename... Values>
  Writer& put(const Values&... values) {
    (write(values), ...);
    return *this;
  }

  bool empty() const { return bytes_.empty(); }
  std::string take() { return std::exchange(bytes_, {}); }

  /// The same, and goes on in the room of `used`.
  std::string trade(std::string used) {
    used.clear();
    return std::exchange(bytes_, std::move(used));
  }

 private:
  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void write(T value) {
    auto rest = static_cast<std::uint64_t>(value);
    for (; rest >= 0x80; rest >>= 7) bytes_ += static_cast<char>(rest | 0x80);
    bytes_ += static_cast<char>(rest);
  }

  // Swapped, so that round numbers are short. 1 takes a single byte.
  void write(double value) {
    write(__builtin_bswap64(std::bit_cast<std::uint64_t>(value) ^ kBitsOfOne));
  }

  void write(std::string_view text) {
    write(text.size());
    // With room to spare, or the next few values would make it copy a long text again.
    if (const std::size_t size = bytes_.size() + text.size(); size > bytes_.capacity())
      bytes_.reserve(size + 256);
    bytes_ += text;
  }

  template <typename T>
  void write(const std::vector<T>& values) {
    write(values.size());
    for (const T& value : values) write(value);
  }

  void write(const Signature& s) {
    put(s.collective, s.dtype, s.shape, s.op, s.prescale, s.postscale, s.root, s.device,
        s.process_set, s.group, s.unfused, s.counts, s.stands_for, s.origin.place,
        s.origin.rank + 1);
  }

  void write(const TensorType& tensor) { put(tensor.dtype, tensor.shape); }

  std::string bytes_;
};

/// Reads what a Writer wrote. Throws Aborted if the message ends early.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <typename T>
  T get() {
    T value{};
    read(value);
    return value;
  }

  template <typename... Values>
  void fill(Values&... values) {
    (read(values), ...);
  }

  bool empty() const { return bytes_.empty(); }

 private:
  void need(std::size_t count) const {
    if (count > bytes_.size()) throw Error(ErrorCode::Aborted, "a control message is damaged");
  }

  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  void read(T& value) {
    std::uint64_t bits = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      need(1);
      const auto byte = static_cast<unsigned char>(bytes_.front());
      bytes_.remove_prefix(1);
      bits |= static_cast<std::uint64_t>(byte & 0x7f) << shift;
      if (byte < 0x80) break;
    }
    value = static_cast<T>(bits);
  }

  void read(double& value) {
    value = std::bit_cast<double>(__builtin_bswap64(get<std::uint64_t>()) ^ kBitsOfOne);
  }

  void read(std::string& text) {
    const auto size = get<std::size_t>();
    need(size);
    text = bytes_.substr(0, size);
    bytes_.remove_prefix(size);
  }

  template <typename T>
  void read(std::vector<T>& values) {
    const auto size = get<std::size_t>();
    need(size);
    values.resize(size);
    for (T& value : values) read(value);
  }

  void read(Signature& s) {
    fill(s.collective, s.dtype, s.shape, s.op, s.prescale, s.postscale, s.root, s.device,
         s.process_set, s.group, s.unfused, s.counts, s.stands_for, s.origin.place, s.origin.rank);
    --s.origin.rank;  // So that -1 is short.
  }

  void read(TensorType& tensor) { fill(tensor.dtype, tensor.shape); }

  std::string_view bytes_;
};

}  // namespace halay
