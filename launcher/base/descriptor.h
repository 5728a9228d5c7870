#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace halay::launcher {

/// An open file, or none.
class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

  void stop_blocking() const;

  /// What can be read without waiting, up to 64 KiB. Closes the file at its end.
  std::string read_some();

 private:
  int number_;
};

/// Writes all of `bytes`, waiting as needed. False, with errno, if that fails.
bool write_all(int file, std::string_view bytes);

/// Neither end is inherited by programs.
struct Pipe {
  Descriptor reader, writer;
};
Pipe make_pipe();

/// The same of two sockets, so either end can also do the other's job.
Pipe make_socket_pair();

}  // namespace halay::launcher
