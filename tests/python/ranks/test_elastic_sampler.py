"""ElasticSampler through changes of size. Each rank plays all the ranks of a job."""

import collections
import itertools
import random

import pytest
from torch.utils.data import DataLoader
from twins import RANK

from halay.torch._job import Place, job
from halay.torch.elastic import ElasticSampler


@pytest.fixture
def become(monkeypatch):
    return lambda rank, size: monkeypatch.setattr(job, "place", Place(rank, size, 0, 1, 0, 1))


@pytest.mark.parametrize("count", [0, 1, 2, 7, 256, 1000])
def test_the_order_is_horovods(count, become):
    become(1, 2)
    sampler = ElasticSampler(range(count), seed=RANK - 1)
    sampler.set_epoch(2**40)
    expected = list(range(count))
    random.Random(RANK - 1 + 2**40).shuffle(expected)
    expected += expected[: count % 2]
    assert list(sampler) == expected[1::2] and len(sampler) == len(expected) // 2
    assert list(ElasticSampler(range(6), shuffle=False)) == [1, 3, 5]


def training(sampler, progress, batch_size, habit):
    """Yields at each commit, with the batch that it covers."""
    while progress["epoch"] < 3:
        epoch = progress["epoch"]
        if habit == "start":
            sampler.set_epoch(epoch)
        # As a loader's workers do, this reads ahead of the training.
        for i, batch in enumerate(list(DataLoader(sampler.dataset, batch_size, sampler=sampler))):
            sampler.record_batch(i, batch_size)
            yield epoch, batch.tolist()
        if habit != "start":
            sampler.set_epoch(epoch + 1 if habit == "end" else epoch)
        progress["epoch"] += 1
        yield epoch, []


@pytest.mark.parametrize("habit", ["start", "end", "end, with the old number"])
def test_each_sample_is_committed_once(habit, become):
    chance = random.Random(RANK)
    for _ in range(25):
        count, batch_size = chance.choice([1, 2, 5, 23, 24]), chance.randint(1, 4)
        saved = {"epoch": 0}, ElasticSampler(range(count)).state_dict()
        steps = collections.defaultdict(list)
        while saved[0]["epoch"] < 3:
            size, commits = chance.randint(1, 7), chance.randint(1, 3)
            parts = []
            for rank in range(size):
                become(rank, size)
                sampler, progress = ElasticSampler(range(count)), dict(saved[0])
                sampler.load_state_dict(saved[1])
                loop = training(sampler, progress, batch_size, habit)
                parts.append(list(itertools.islice(loop, commits)))
            saved = progress, sampler.state_dict()
            for step in zip(*parts, strict=True):
                if samples := [sample for _, batch in step for sample in batch]:
                    steps[step[0][0]].append((size, samples))
        for epoch in range(3):
            *full, (size, last) = steps[epoch]
            before = [sample for _, samples in full for sample in samples]
            assert len(set(before)) == len(before)
            assert {*before, *last} == set(range(count))
            assert len(before) + len(last) - count < size


def test_a_negative_batch_is_refused():
    with pytest.raises(ValueError, match="at least 0"):
        ElasticSampler(range(3)).record_batch(0, -1)
