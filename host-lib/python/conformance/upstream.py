"""Loads torch's own `DistributedTest` so that it runs on outboard.

Torch skips many of these tests for any backend that is not one of its own, by name. Those skips are switched off here,
so that every test runs unless `left_out.toml` names it, or it finds that it has no GPU.
"""

import os
import sys
import unittest
from pathlib import Path
from unittest import mock

os.environ.update(BACKEND="outboard", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import torch
from torch.testing._internal import common_distributed, common_utils

from harness import processes
from outboard.torch import _group

for feature in "plugin", "ddp", "subgroup":
    common_distributed.DistTestCases.backend_feature[feature].add("outboard")


def _never_skip(*_):
    return lambda test: test


with (
    mock.patch.multiple(
        common_utils, skip_but_pass_in_sandcastle_if=_never_skip, skip_but_pass_in_sandcastle=_never_skip
    ),
    # Torch wants eight ranks for the tests of subgroups, which use only ranks 0 to 2.
    mock.patch.object(common_distributed, "skip_if_small_worldsize", _never_skip()),
):
    from torch.testing._internal.distributed import distributed_test

# The server from which the ranks are forked imports this module once. It looks for it on PYTHONPATH alone.
os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
processes.set_forkserver_preload([__name__, "torch._dynamo"])


def _become_rank(variables, target, args, kwargs):
    os.environ.update(variables)
    # Torch reads this variable at import, and sets it anew for each test.
    distributed_test.INIT_METHOD = variables["INIT_METHOD"]
    target(*args, **kwargs)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    """Each test starts its ranks. Without `_start_processes`, torch would pass every test without running it."""

    def setUp(self):
        super().setUp()

        def process(target, name, args, kwargs):
            return processes.Process(target=_become_rank, name=name, args=(dict(os.environ), target, args, kwargs))

        self._start_processes(process)

    def run_test(self, test_name, parent_pipe):
        """In a rank, runs the test and leaves a file that proves it."""
        assert isinstance(torch.distributed.group.WORLD, _group.ProcessGroup)
        if test_name.startswith("test_accumulate_gradients_no_sync"):
            # These build their model on the CPU only if they see this name. The process group stays ours.
            distributed_test.BACKEND = "gloo"
        if os.environ.get("SABOTAGE"):
            _group.reduction_of = lambda tensor, options, real=_group.reduction_of: (real(tensor, options)[0], "min")
        Path(os.environ["PROOFS"], f"{test_name}.{self.rank}").touch()
        super().run_test(test_name, parent_pipe)


NAMES = unittest.defaultTestLoader.getTestCaseNames(Suite)
