#include "torch_ops/optimizer/api/held_commit.h"

#include <halay/rounds.h>
#include <halay/runtime.h>

#include <string>

#include "torch_ops/ops/core/objects.h"

namespace halay::detail {

std::string HeldCommit::own() const {
  if (after_sync_.empty()) return "";
  const std::string last = elastic::name_of_last_commit();
  return last == after_sync_ ? copied_ : last;
}

bool HeldCommit::is_that_of_root() {
  if (!elastic::is_elastic_job()) return false;
  of_root_ = synchronize(broadcast_text(runtime(), own(), 0, {"halay.elastic.commit"}));
  return !of_root_.empty() && of_root_ == own();
}

void HeldCommit::note_resumed() {
  after_sync_ = elastic::name_of_last_commit();
  copied_ = of_root_.empty() ? after_sync_ : of_root_;
}

}  // namespace halay::detail
