"""Contexts, and the one that `init` and `empty` share."""

from __future__ import annotations

import logging
import math
import multiprocessing
import operator
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, TypeAlias

from outboard import _exit, _native
from outboard._errors import ArgumentError
from outboard._team import Team

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

Allgather: TypeAlias = Callable[[bytes], Sequence[bytes]]
Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


class Context:
    """A process's connection to its agent. It makes teams, and arrays in library buffers.

    Most programs call `outboard.init` instead. An argument that is not given comes from the variable of the same
    name, such as `OUTBOARD_AGENT`. `progress` is "offload", "host" or "thread". `combine` is "auto", "host" or
    "agent", and says who does the part of a collective that stays inside a node.
    """

    def __init__(
        self,
        *,
        agent: str | None = None,
        progress: str | None = None,
        link: str | None = None,
        fabric: str | None = None,
        local_rank: int | None = None,
        combine: str | None = None,
    ) -> None:
        self._adopt(_native.Context(agent, progress, link, fabric, local_rank, combine))

    def _adopt(self, native: _native.Context) -> Self:
        self._native = native
        _exit.register(self)
        return self

    @property
    def progress(self) -> str:
        """Who runs its collectives: "offload", "host" or "thread"."""
        return self._native.progress

    @property
    def link(self) -> str:
        """The name of its host link, such as "shm" or "rdma"."""
        return self._native.link

    def team(
        self,
        *,
        rank: int | None = None,
        size: int | None = None,
        allgather: Allgather | None = None,
        timeout: float | None = None,
        fabric: str | None = None,
    ) -> Team:
        """Forms a team in this context. The arguments are those of `outboard.init`."""
        return Team(self._native.team(_peers(rank, size, allgather), timeout, fabric), self)

    def empty(self, shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
        """Returns an uninitialised NumPy array in a library buffer, which the agent reaches without a copy."""
        import numpy as np  # noqa: PLC0415 - PyTorch programs, and those with other buffers, never need NumPy.

        lengths = [operator.index(length) for length in (shape if isinstance(shape, Sequence) else [shape])]
        element = np.dtype(dtype)
        if element.hasobject or min(lengths, default=0) < 0:
            raise ArgumentError(f"there is no array of shape {shape} and type {element}; use numbers, 0 or more")
        buffer: Any = self._native.allocate(math.prod(lengths) * element.itemsize)
        return np.ndarray(lengths, element, buffer)

    def close(self) -> None:
        """Lets go of the context, which ends with its last team and request. Its arrays stay valid."""
        self._native.release()

    _close_at_exit = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _peers(rank: int | None, size: int | None, allgather: Allgather | None) -> tuple[int, int, Allgather] | None:
    if rank is None and size is None and allgather is None:
        return None
    if rank is None or size is None or allgather is None or not 0 <= rank < size:
        raise ArgumentError("give `rank` (from 0), `size` and `allgather` together, or none to use the launcher's")
    return rank, size, allgather


_default: Context | None = None
# Whether `_default` was made by `empty` without an agent. The ranks have not agreed on such a context.
_is_provisional = False


def _form(peers: tuple[int, int, Allgather] | None, timeout: float | None, fabric: str | None) -> Team:
    global _default, _is_provisional
    candidate = None if _default is None or _is_provisional else _default._native
    made, team = _native.init(candidate, peers, timeout, fabric)
    if made is not None:
        _default, _is_provisional = Context.__new__(Context)._adopt(made), False
    assert _default is not None
    return Team(team, _default)


def _check_not_a_spawned_worker(team: Team) -> None:
    """Refuses the team of one that each spawned worker would inherit from a launcher that started only their parent."""
    is_worker = multiprocessing.parent_process() is not None and "MASTER_ADDR" in os.environ
    if is_worker and team.size == 1 and "WORLD_SIZE" not in os.environ:
        team.close()
        raise ArgumentError(
            "this worker has MASTER_ADDR but no rank, so it would be a team of one; set RANK and WORLD_SIZE in each "
            "worker, or give `rank`, `size` and `allgather`"
        )


def init(
    *,
    rank: int | None = None,
    size: int | None = None,
    allgather: Allgather | None = None,
    timeout: float | None = None,
    fabric: str | None = None,
) -> Team:
    """Forms a team of all the ranks that the launcher started, or of this process alone if there is no launcher.

    To use another library's ranks instead, give `rank`, `size` and an `allgather` that takes this rank's bytes and
    returns every rank's, such as mpi4py's `comm.allgather`. `timeout` is in seconds, and applies to forming the team
    and to each collective.

    If nobody named an agent and some rank finds none, all ranks use `thread` progress, and rank 0 logs that.
    """
    earlier = _default
    team = _form(_peers(rank, size, allgather), timeout, fabric)
    if allgather is None:
        _check_not_a_spawned_worker(team)
    lacking = team.context._native.ranks_without_agent
    if lacking is not None and team.context is not earlier and team.rank == 0:
        logging.getLogger("outboard").warning(
            "outboard: %s found no agent, so all ranks use thread progress. To offload, start the job under "
            "`outboard run` or name an agent in OUTBOARD_AGENT. OUTBOARD_PROGRESS=thread silences this.",
            lacking,
        )
    return team


def empty(shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]:
    """Returns an uninitialised NumPy array in a library buffer of the context that `init` uses.

    Call `init` first. Without an agent, an array that is made earlier works, but only as fast as any other.
    """
    global _is_provisional  # noqa: PLW0603
    context = _default
    if context is None or not context._native.is_connected:
        context = _form((0, 1, lambda mine: [mine]), None, None).context
        _is_provisional = context.progress != "offload"
    return context.empty(shape, dtype)
