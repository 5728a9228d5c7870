#include "launcher/elastic/founders.h"

#include <utility>

#include "support/text.h"

namespace halay::launcher {

void Founders::add(Worker& worker) {
  if (!std::exchange(worker.is_founder, true)) ++left_;
}

bool Founders::take_grouping(Worker& worker) {
  if (!is_before_rounds()) return false;
  add(worker);
  has_own_groups_ = true;
  return true;
}

std::optional<Failure> Founders::take_loss(const Worker& worker, const Loss& loss) {
  if (is_before_rounds() && loss.kind != Loss::Kind::Unreachable) ++dropouts_;
  if (!is_part_of_job(worker)) return std::nullopt;
  --left_;
  const std::optional<Cause>& first = round_.cause;
  if (left_ != 0 || !first || first->is_from_outside) return std::nullopt;
  return Failure(first->code,
                 concat("all ranks have failed", has_own_groups_ ? "" : " at the start",
                        ". The first: ", first->text, '.'));
}

void Founders::take_dismissal(const Worker& worker) {
  if (is_before_rounds()) ++dropouts_;
  if (is_part_of_job(worker)) --left_;
}

bool Founders::is_part_of_job(const Worker& worker) const {
  return is_before_rounds() && worker.is_founder;
}

bool Founders::has_trained_in_group(const Worker& worker) const {
  return has_own_groups_ && worker.is_founder;
}

}  // namespace halay::launcher
