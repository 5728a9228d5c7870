"""Loops that commit anywhere. A failure must leave the weights as they are without one.

All checks run in one job, since starting the ranks takes longer than most of them.
"""

import gc

import dropped
import kept
import put_off
from common import State, make_state

import halay.torch as hvd


@hvd.elastic.run
def shut_down_on_some_ranks(state):
    if hvd.rank() == 1:
        hvd.shutdown()


hvd.init()
make_state()
gc.freeze()  # Each new optimizer runs the collector, which would go through all of torch.
for module in kept, dropped, put_off:  # The last check of all leaves a gradient that awaits a step.
    for name, check in vars(module).items():
        if name.startswith("check_"):
            check()
shut_down_on_some_ranks(State())
print("all loops are right")
