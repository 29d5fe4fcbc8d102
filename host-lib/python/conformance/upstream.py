"""Loads torch's own `DistributedTest` so that it runs on outboard.

Torch skips many of these tests for any backend that is not one of its own, by name. Those skips are switched off here,
so that every test runs unless `left_out.toml` names it, or it finds that it has no GPU.
"""

import multiprocessing
import os
import unittest
from pathlib import Path
from unittest import mock

os.environ.update(BACKEND="outboard", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_distributed import DistTestCases

from outboard.torch import _group

for feature in "plugin", "ddp", "subgroup":
    DistTestCases.backend_feature[feature].add("outboard")


def _never_skip(*_):
    return lambda test: test


with mock.patch.multiple(
    common_utils, skip_but_pass_in_sandcastle_if=_never_skip, skip_but_pass_in_sandcastle=_never_skip
):
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__, "torch._dynamo"])


def _become_rank(variables, target, args, kwargs):
    os.environ.update(variables)
    target(*args, **kwargs)


class Suite(TestDistBackend, DistributedTest._DistTestBase):
    """Each test starts three ranks. Without `_start_processes`, torch would pass every test without running it."""

    def setUp(self):
        super().setUp()

        def process(target, name, args, kwargs):
            return processes.Process(target=_become_rank, name=name, args=(dict(os.environ), target, args, kwargs))

        self._start_processes(process)

    def run_test(self, test_name, parent_pipe):
        """In a rank, runs the test and leaves a file that proves it."""
        assert isinstance(torch.distributed.group.WORLD, _group.ProcessGroup)
        if os.environ.get("SABOTAGE"):
            _group.reduction_of = lambda tensor, options, real=_group.reduction_of: (real(tensor, options)[0], "min")
        Path(os.environ["PROOFS"], f"{test_name}.{self.rank}").touch()
        super().run_test(test_name, parent_pipe)


NAMES = unittest.defaultTestLoader.getTestCaseNames(Suite)
