"""Training that goes on when ranks and hosts come and go."""

from halay.torch.elastic._base import ObjectState, State
from halay.torch.elastic._rounds import run
from halay.torch.elastic.sampler import ElasticSampler
from halay.torch.elastic.state import TorchState

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]
