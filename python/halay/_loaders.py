"""Describes a DataLoader for the timeline, so that one trace shows if all ranks load all data.

It runs only while a timeline does. It reads no sample, since that could draw random numbers.
"""

import itertools
import sys
import weakref
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _BaseDataLoaderIter

Facts = dict[str, int | str]

# With any other sampler, a script may share the data out in a way of its own.
_PLAIN_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
)
_DEEPEST = 6
_MOST_MARKS = 500
_ELEMENTS_OF_AN_ARRAY = 16

_known: weakref.WeakKeyDictionary[_BaseDataLoaderIter, Facts] = weakref.WeakKeyDictionary()


def describe_current() -> Facts:
    """The facts about the loader whose __next__() is running on this thread."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not _BaseDataLoaderIter.__next__.__code__:
        frame = frame.f_back
    if frame is None:
        return {}
    batches = frame.f_locals["self"]
    if batches not in _known:
        _known[batches] = {}  # It stays so if the next line raises.
        _known[batches] = _describe(batches._index_sampler, batches._dataset)
    return _known[batches]


def _describe(sampler: Any, dataset: Any) -> Facts:
    if isinstance(dataset, data.IterableDataset):
        return {}
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    facts: Facts = {"sampler": type(sampler).__name__}
    if type(sampler) in _PLAIN_SAMPLERS:
        facts["samples"] = len(sampler)
        if len(sampler) == len(dataset):
            marks = list(itertools.islice(_marks_of(dataset, _DEEPEST), _MOST_MARKS))
            facts["whole_data"] = zlib.crc32(ascii(marks).encode())
    return facts


def _marks_of(value: Any, depth: int) -> Iterator[object]:
    """A few of the values that a data set holds. They tell apart the shards of different ranks."""
    if depth == 0:
        return
    parts: Any = ()
    if isinstance(value, str | bytes):
        yield value[:100], value[-100:]
    elif isinstance(value, int | float | range) or type(value).__module__.startswith("pathlib"):
        yield value
    elif isinstance(value, torch.Tensor) or type(value).__module__ == "numpy":
        yield _elements_of(value)
    elif isinstance(value, list | tuple):
        yield len(value)
        parts = *value[:2], *value[-2:]
    elif isinstance(value, dict):
        parts = itertools.islice(value.values(), _MOST_MARKS)
    elif type(value).__module__.startswith("pandas") and hasattr(value, "index"):
        yield list(value.index[:2]), list(value.index[-2:])
    elif hasattr(type(value), "__getitem__"):
        parts = getattr(value, "__dict__", {}).values()
    for part in parts:
        yield from _marks_of(part, depth - 1)


def _elements_of(array: Any) -> list[object]:
    """Elements from all over a tensor or a NumPy array, whose first ones are often just zeros."""
    shape = getattr(array, "shape", None)
    if not isinstance(shape, tuple) or 0 in shape:
        return []
    count = _ELEMENTS_OF_AN_ARRAY
    picked = (array[tuple(size * i // count for size in shape)] for i in range(count))
    return [each.item() if hasattr(each, "item") else type(each).__name__ for each in picked]
