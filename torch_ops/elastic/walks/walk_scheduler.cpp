#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "torch_ops/elastic/walks/private_member.h"
#include "torch_ops/elastic/walks/walks.h"

namespace halay::detail {
namespace {

using torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

HALAY_EXPOSE_MEMBER(scheduler_steps, LRScheduler, step_count_, unsigned);
HALAY_EXPOSE_MEMBER(plateau_best, Plateau, best, float);
HALAY_EXPOSE_MEMBER(plateau_cooldown, Plateau, cooldown_counter, int);
HALAY_EXPOSE_MEMBER(plateau_epoch, Plateau, last_epoch, int);
HALAY_EXPOSE_MEMBER(plateau_bad_epochs, Plateau, num_bad_epochs, int);

}  // namespace

void walk_scheduler(Walker& walker, LRScheduler& scheduler) {
  walker.values(scheduler_steps(scheduler));
}

void walk_scheduler(Walker& walker, Plateau& scheduler) {
  walker.values(plateau_best(scheduler), plateau_cooldown(scheduler), plateau_epoch(scheduler),
                plateau_bad_epochs(scheduler));
}

}  // namespace halay::detail
