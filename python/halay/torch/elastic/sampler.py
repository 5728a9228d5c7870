"""A sampler that shares out what is left of an epoch whenever the ranks change."""

import operator
import random
from collections.abc import Iterator, Sized

import torch
from torch import Tensor
from torch.utils.data import Sampler

from halay.torch import _C
from halay.torch._job import place


class ElasticSampler(Sampler[int]):
    """Put it in the state, and call record_batch() for each step before the commit.

    An epoch is one order of the samples, the same for any number of ranks. Each step takes the next
    ones from it, so one count says what is left. Fewer than size() samples pad the last step.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0  # Of this epoch's samples, by all ranks together.
        self._start = 0  # Where in the order an iteration begins.
        self._is_resuming = False  # The epoch was loaded, and has not gone on since.
        self._shuffled: tuple[tuple[int, int], Tensor] | None = None

    @property
    def rank(self) -> int:
        return place().rank

    @property
    def num_replicas(self) -> int:
        return place().size

    @property
    def num_samples(self) -> int:
        """Of this rank, in one iteration."""
        return -(-max(len(self.dataset) - self._start, 0) // self.num_replicas)

    @property
    def total_size(self) -> int:
        return self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Begins an epoch. Call it at the end of the last one, or at the start of this one.

        An epoch that is being resumed keeps its progress when it is named again.
        """
        epoch = operator.index(epoch)
        if self._is_resuming and epoch == self.epoch:
            return
        self.epoch, self.processed_num, self._start = epoch, 0, 0
        self._is_resuming = False

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Counts the next `batch_size` samples of every rank as done. The index is not used."""
        if operator.index(batch_size) < 0:
            raise ValueError(f"record_batch() needs a batch_size of at least 0, not {batch_size}")
        count = self.processed_num + operator.index(batch_size) * self.num_replicas
        self.processed_num = min(count, len(self.dataset))
        self._is_resuming = False

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: dict[str, int]) -> None:
        self.epoch = state_dict["epoch"]
        self.processed_num = state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Makes later iterations leave out the samples that have been recorded."""
        self._start = self.processed_num
        self._is_resuming = True

    def __len__(self) -> int:
        return self.num_samples

    def __iter__(self) -> Iterator[int]:
        left = self._order()[self._start :]
        places = torch.arange(self.num_samples, device="cpu") * self.num_replicas + self.rank
        return self._iterate(left[places % max(len(left), 1)].tolist())

    def _iterate(self, indices: list[int]) -> Iterator[int]:
        yield from indices
        self._is_resuming = False  # The epoch may have had no batch left to record.

    def _order(self) -> Tensor:
        count, seed = len(self.dataset), self.seed + self.epoch
        if not self.shuffle:
            return torch.arange(count, device="cpu")
        if self._shuffled is None or self._shuffled[0] != (count, seed):
            words = random.Random(seed).getstate()[1][:-1]
            self._shuffled = (count, seed), _C.shuffled_range(count, words)
        return self._shuffled[1]
