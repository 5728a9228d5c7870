#pragma once

#include "launcher/channel/uplink.h"

namespace halay::launcher {

/// A rank's standard streams, as its supervisor relays them.
class RankStreams {
 public:
  /// FromCaller is a socket, on which the rank also answers.
  enum class Input { FromHalayrun, FromCaller, Inherited, None };

  /// `window` is the first credit. Throws Failure.
  RankStreams(Uplink& uplink, long window, Input input);

  /// What the child will read, until close_childs_ends().
  int childs_input() const { return in_.reader ? in_.reader.get() : 0; }

  /// In the child, before it becomes the program.
  void attach() const;

  /// In the supervisor, once the child is there.
  void close_childs_ends();

  void watch(Poller& poller) const;

  /// Moves what can be moved without waiting. Returns the bytes of output among it.
  std::size_t relay();

  void add_credit(long bytes) { credit_ += bytes; }
  void add_input(const std::string& bytes);

  /// For when halayrun is out of reach, so that a rank which is saving does not block.
  void discard_output();

  /// Has the rest of the output appended to a new temporary file, by processes that last as long as
  /// its writers. Returns the file's path. Throws Failure.
  std::string divert_to_file();

  /// halayrun has no room, so the rank's writes may block.
  bool is_held_back() const { return credit_ <= 0; }

  /// Some process can still write to them.
  bool is_open() const { return out_.reader || err_.reader || answer_; }

 private:
  void feed_input();

  Uplink& uplink_;
  long credit_;
  Pipe in_, out_, err_;
  Descriptor answer_;
  std::string input_;
  bool is_input_over_ = false, is_discarding_ = false;
};

}  // namespace halay::launcher
