"""The parts of elastic training that Horovod defines for all frameworks."""

from halay.torch.elastic._base import ObjectState, State
from halay.torch.elastic._rounds import run_fn

__all__ = ["ObjectState", "State", "run_fn"]
