#pragma once

#include <halay/torch/elastic.h>

#include "torch_ops/elastic/commit_gate.h"
#include "torch_ops/elastic/snapshot.h"
#include "torch_ops/elastic/trained_states.h"
#include "torch_ops/optimizer/api/held_commit.h"

namespace halay::elastic {

class State::Impl {
 public:
  /// `kind` must be a literal. `walk` and `handler` may each be empty.
  void add(std::string name, std::string_view kind, detail::Walk walk,
           std::shared_ptr<Handler> handler = nullptr);

  void save();
  void restore();
  void sync(bool holds_commit_of_root);
  void save_after_vote(bool is_commit);

  /// False if a newcomer has skipped the call.
  bool run(std::optional<std::int64_t> position, const std::function<void()>& train);

  std::vector<std::function<void()>> reset_callbacks;
  std::vector<const torch::optim::Optimizer*> optimizers;
  const std::shared_ptr<detail::StateView> view =
      std::make_shared<detail::StateView>(detail::StateView{whole()});

 private:
  struct Part {
    std::string name;
    std::string_view kind;
    detail::Walk walk;
    std::shared_ptr<Handler> handler;
  };

  void resume(bool is_reset);
  std::vector<at::Tensor> parameters() const;
  void drop_gradients() const;
  void wait_for_devices() const { snapshot_.wait_for_devices(); }
  void walk_parts(detail::Walker& walker) const;
  detail::Walk whole() const;
  std::vector<std::size_t> expected_memory() const;

  std::vector<Part> parts_;
  detail::Snapshot snapshot_;
  detail::CommitGate gate_;
  detail::HeldCommit held_;
  bool is_running_ = false;  // Inside run().
  bool is_saved_ = false;    // With all the parts that it has now.
};

}  // namespace halay::elastic
