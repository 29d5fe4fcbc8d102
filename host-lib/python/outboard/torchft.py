"""A process group for torchft, which forms a new team for each quorum of replicas.

manager = torchft.Manager(pg=outboard.torchft.ProcessGroupOutboard(), ...)
"""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from outboard.torch._group import ProcessGroup

__all__ = ["ProcessGroupOutboard"]


class ProcessGroupOutboard(ProcessGroupWrapper):  # type: ignore[misc]  # torchft has no types.
    """Takes the place of `torchft.ProcessGroupGloo`, and like it takes a `timeout`."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> ProcessGroup:
        return ProcessGroup(store, rank, world_size, self._timeout)

    def getBackendName(self) -> str:  # noqa: N802 - C++ looks for this name.
        return "torchft-outboard"

    def abort(self, errored: bool = True) -> None:
        """Fails the team if a replica has failed. For a new quorum it lets the other replicas finish instead."""
        if not errored and isinstance(self._pg, ProcessGroup) and not self._pg.works.unfinished:
            self.shutdown()
        group = self._pg
        super().abort(errored)
        if isinstance(group, ProcessGroup):
            group.shutdown()

    def shutdown(self) -> None:
        if isinstance(self._pg, ProcessGroup):
            self._pg.shutdown()
        super().shutdown()
