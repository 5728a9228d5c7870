#pragma once

#include <halay/torch/elastic.h>

#include "torch_ops/elastic/commit_gate.h"
#include "torch_ops/elastic/snapshot.h"

namespace halay::elastic {

/// What State and run() share.
class State::Impl {
 public:
  /// `kind` must be a literal. `walk` and `handler` may each be empty.
  void add(std::string name, std::string_view kind, detail::Walk walk,
           std::shared_ptr<Handler> handler = nullptr);

  void save();
  void restore();
  void sync();
  void save_after_vote(bool is_commit);
  void drop_gradients() const;
  void wait_for_devices() const { snapshot_.wait_for_devices(); }

  std::vector<std::function<void()>> reset_callbacks;
  detail::CommitGate gate;
  bool is_running = false;  ///< Inside run().

 private:
  struct Part {
    std::string name;
    std::string_view kind;
    detail::Walk walk;
    std::shared_ptr<Handler> handler;
  };

  void walk_parts(detail::Walker& walker) const;
  detail::Walk whole() const;

  std::vector<Part> parts_;
  detail::Snapshot snapshot_;
  bool is_saved_ = false;  // With all the parts that it has now.
};

}  // namespace halay::elastic
