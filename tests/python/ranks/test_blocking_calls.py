"""A blocking call takes a short way when it can, and that must not show."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from twins import RANK, SIZE

import halay.torch as hvd

CALLS = {
    "allreduce": {"op": hvd.Max, "prescale_factor": 2.0, "postscale_factor": 3.0},
    "allreduce_": {},
    "broadcast": {"root_rank": SIZE - 1},
    "broadcast_": {"root_rank": 0},
    "allgather": {},
    "alltoall": {},
    "reducescatter": {"op": hvd.Sum, "postscale_factor": 0.5},
}


@pytest.mark.parametrize("name", [None, "", "näme"])
@pytest.mark.parametrize("call", CALLS)
def test_it_pairs_with_the_asynchronous_form(call, name):
    asynchronous = getattr(hvd, call.rstrip("_") + "_async" + "_" * call.endswith("_"))

    def slowly(tensor, **options):
        result = hvd.synchronize(asynchronous(tensor, **options))
        return result[0] if call == "alltoall" else result

    own = torch.randn(2 * SIZE, 3)
    expected = slowly(own.clone(), name=name, **CALLS[call])
    run = getattr(hvd, call) if RANK == 0 else slowly
    result = run(own, name=name, **CALLS[call])
    assert_close(result, expected, rtol=0, atol=0)
    assert (result is own) == call.endswith("_")
    assert own._version == 0


def test_modes_and_the_profiler_see_the_custom_op():
    seen = []

    def note(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    tensor = torch.ones(2)
    for base, hook in (
        (TorchDispatchMode, "__torch_dispatch__"),
        (TorchFunctionMode, "__torch_function__"),
    ):
        seen.clear()
        with type("Mode", (base,), {hook: note})():
            hvd.allreduce(tensor)
        assert "halay.allreduce.default" in seen
    with torch.autograd.profiler.profile() as profile:
        hvd.allgather(tensor)
    assert "halay::allgather" in [event.name for event in profile.function_events]


def test_a_result_follows_inference_mode():
    assert not hvd.allreduce(torch.ones(2)).is_inference()
    with torch.inference_mode():
        assert hvd.allreduce(torch.ones(2)).is_inference()
