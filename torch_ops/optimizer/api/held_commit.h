#pragma once

#include <string>

namespace halay::detail {

/// Tells which ranks hold the same commit after a change. Each call of run() needs a new one, which
/// holds none until the call's first sync has ended: rank 0 may have loaded a checkpoint before it.
class HeldCommit {
 public:
  /// A collective, before each sync of run(). Always false in a job that is not elastic.
  bool is_that_of_root();

  /// After elastic::note_resumed().
  void note_resumed();

 private:
  // Commits go by their names, and an empty one is none.
  std::string own() const;

  std::string of_root_;
  // The save after a sync has a name of its own, but is no further than the commit that it has
  // copied. A rank that has failed just before that save is therefore not behind.
  std::string after_sync_, copied_;
};

}  // namespace halay::detail
