"""PyTorch's own distributed_test on 3 ranks. BACKEND=gloo runs it on Gloo, for comparison.

It skips many tests for a back end whose name it does not know. Those run here too.
"""

import multiprocessing
import os
import re
import time
import types
import unittest
from unittest import mock

import pytest

BACKEND = os.environ.setdefault("BACKEND", "halay")
os.environ["WORLD_SIZE"] = "3"

from torch.testing._internal import common_distributed  # noqa: E402

for feature in "ddp", "subgroup", "plugin":
    common_distributed.DistTestCases.backend_feature[feature].add("halay")

from torch.testing._internal.distributed import distributed_test  # noqa: E402

distributed_test.PROFILING_SUPPORTED_BACKENDS.append("halay")
distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.append("halay")
TESTS = distributed_test.DistributedTest._DistTestBase

# Its loops look ten times a second whether the ranks are ready, which would take most of the time.
distributed_test.time = common_distributed.time = types.SimpleNamespace(
    **{**vars(time), "sleep": lambda seconds: time.sleep(0.005 if seconds == 0.1 else seconds)}
)

pytestmark = pytest.mark.external


class TestSuite(distributed_test.TestDistBackend, TESTS):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _check_return_codes(self, *arguments):
        super()._check_return_codes(*arguments)  # It overlooks a crash of any rank but the first.
        assert [process.exitcode for process in self.processes] == [0, 0, 0]

    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        with mock.patch.object(
            distributed_test, "BACKEND", "gloo"
        ):  # It picks the CPU by the name.
            super()._test_accumulate_gradients_no_sync(*arguments, **options)

    if BACKEND == "halay":

        @pytest.mark.xfail(strict=True, reason='DDP logs every back end outside torch as "custom"')
        def test_ddp_logging_data_cpu(self):
            super().test_ddp_logging_data_cpu()

        def test_ddp_logging_data_cpu_but_for_the_name(self):
            with mock.patch("torch.distributed.get_backend", return_value="custom"):
                super().test_ddp_logging_data_cpu()


FOR_OTHERS = re.compile(r"gloo|Only MPI", re.IGNORECASE)
STILL_SKIPPED = {
    "test_barrier_timeout_global": "it needs another init method, and is skipped for Gloo too",
    "test_monitored_barrier_gloo": "it expects Gloo's wording",
    "test_monitored_barrier_gloo_subgroup": "it expects Gloo's wording",
    "test_monitored_barrier_gloo_rank_0_timeout": "it expects Gloo's wording, for a timeout of 0",
}

for name in vars(TESTS) if BACKEND == "halay" else ():
    if name in STILL_SKIPPED:
        setattr(TestSuite, name, unittest.skip(STILL_SKIPPED[name])(getattr(TESTS, name)))
    elif FOR_OTHERS.search(getattr(vars(TESTS)[name], "__unittest_skip_why__", "")):
        vars(TESTS)[name].__unittest_skip__ = False
