"""Teams and their collectives."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeAlias, TypedDict, Unpack

from outboard import _exit, _native
from outboard._errors import ArgumentError
from outboard._operands import NO_BYTES, Operand, element_type, in_place, operand, reduction
from outboard._request import Request

if TYPE_CHECKING:
    from outboard._context import Context

# A NumPy array, or anything else with the buffer protocol. Before Python 3.12 no type says that.
Array: TypeAlias = Any
# The element counts of the ranks' blocks, and their offsets unless they lie end to end.
_Blocks: TypeAlias = tuple[Sequence[int], Sequence[int] | None]
_P = ParamSpec("_P")


class Options(TypedDict, total=False):
    """The keyword arguments that every collective takes."""

    timeout: float | None
    """Seconds, in place of the team's timeout."""
    algorithm: str | None
    """An algorithm such as "ring", in place of the automatic choice."""
    dtype: str | None
    """For a reduction, the type of the elements if the array cannot say it, such as "bf16" for uint16."""


def _blocking(post: Callable[_P, Request]) -> Callable[_P, Any]:
    def run(*args: _P.args, **kwargs: _P.kwargs) -> Any:
        return post(*args, **kwargs).wait()

    run.__name__ = run.__qualname__ = post.__name__[1:]
    run.__doc__ = f"Runs `{post.__name__}`, waits for it, and returns its output."
    return run


class Team:
    """An ordered group of ranks, made by `outboard.init` or `Context.team`.

    Every rank makes the same calls in the same order. Each collective has a form that starts with "i" and returns a
    `Request`, and a form that waits. Counts and offsets are in elements.
    """

    def __init__(self, native: _native.Team, context: Context) -> None:
        self._native = native
        self.context = context
        """The context that it was formed in."""
        self.rank: int = native.rank
        """This rank."""
        self.size: int = native.size
        """The number of ranks."""
        self.agents: int = native.agents
        """The number of agents, or of ranks that stand in for them in the `host` and `thread` modes."""
        self.fabric: str = native.fabric
        """The name of its fabric."""
        self.former_ranks: list[int] | None = native.former_ranks
        """For a team that `shrink` made, each rank's number in the team before."""
        _exit.register(self)

    def ibarrier(self, **options: Unpack[Options]) -> Request:
        """Finishes once every rank has posted it."""
        return self._post("barrier", None, None, options)

    def ifan_in(self, root: int = 0, **options: Unpack[Options]) -> Request:
        """Finishes on `root` once every rank has posted it."""
        return self._post("fan-in", None, None, options, root=root)

    def ifan_out(self, root: int = 0, **options: Unpack[Options]) -> Request:
        """Finishes on each rank once `root` has posted it."""
        return self._post("fan-out", None, None, options, root=root)

    def ibcast(self, array: Array, root: int = 0, **options: Unpack[Options]) -> Request:
        """Copies `array` from `root` to every other rank."""
        if self.rank == root:
            return Request(self._post("bcast", array, None, options, root=root)._native, array, self.context)
        return self._post("bcast", None, array, options, root=root)

    def iallreduce(self, array: Array, op: str = "sum", *, out: Array = None, **options: Unpack[Options]) -> Request:
        """Gives every rank the reduction of all ranks' arrays, in `out` or else in place."""
        return self._post("allreduce", array, _either(out, array), options, op=op)

    def ireduce(
        self, array: Array, op: str = "sum", root: int = 0, *, out: Array = None, **options: Unpack[Options]
    ) -> Request:
        """Gives `root` the reduction of all ranks' arrays, in `out` or else in place."""
        out = _either(out, array) if self.rank == root else None
        return self._post("reduce", array, out, options, op=op, root=root)

    def iscan(self, array: Array, op: str = "sum", *, out: Array = None, **options: Unpack[Options]) -> Request:
        """Gives rank i the reduction of ranks 0 to i, in `out` or else in place."""
        return self._post("scan", array, _either(out, array), options, op=op)

    def iexscan(self, array: Array, op: str = "sum", *, out: Array = None, **options: Unpack[Options]) -> Request:
        """Gives rank i the reduction of the ranks before it, in `out` or else in place. Rank 0's is left alone."""
        return self._post("exscan", array, _either(out, array), options, op=op)

    def iallgather(self, array: Array, out: Array = None, **options: Unpack[Options]) -> Request:
        """Gives every rank all ranks' arrays, in `out` or else in a new array of shape (size, *array.shape)."""
        return self._post("allgather", array, _output(out, array, lambda shape: (self.size, *shape)), options)

    def igather(self, array: Array, out: Array = None, root: int = 0, **options: Unpack[Options]) -> Request:
        """Like `iallgather`, but only `root` has an output."""
        out = _output(out, array, lambda shape: (self.size, *shape)) if self.rank == root else None
        return self._post("gather", array, out, options, root=root)

    def iscatter(self, array: Array, out: Array, root: int = 0, **options: Unpack[Options]) -> Request:
        """Gives rank i, in `out`, block i of the `array` of `root`. The other ranks may pass None as `array`."""
        return self._post("scatter", array if self.rank == root else None, out, options, root=root)

    def ialltoall(self, array: Array, out: Array = None, **options: Unpack[Options]) -> Request:
        """Gives rank i block i of every rank's array, in `out` or else in a new array of the same shape."""
        return self._post("alltoall", array, _output(out, array, lambda shape: shape), options)

    def ireduce_scatter(self, array: Array, out: Array = None, op: str = "sum", **options: Unpack[Options]) -> Request:
        """Gives rank i block i of the reduction, in `out` or else in a new array with a share of the first axis."""
        out = _output(out, array, lambda shape: (*(length // self.size for length in shape[:1]), *shape[1:]))
        return self._post("reduce-scatter", array, out, options, op=op)

    def iallgatherv(
        self,
        array: Array,
        out: Array = None,
        *,
        counts: Sequence[int],
        offsets: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Request:
        """Like `iallgather`, but rank i supplies `counts[i]` elements, which go to `offsets[i]` of the output."""
        out = _output(out, array, lambda _: (_extent(counts, offsets),))
        return self._post("allgatherv", array, out, options, output_blocks=(counts, offsets))

    def igatherv(
        self,
        array: Array,
        out: Array = None,
        root: int = 0,
        *,
        counts: Sequence[int] = (),
        offsets: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Request:
        """Like `iallgatherv`, but only `root` has an output, and only it needs `counts`."""
        out = _output(out, array, lambda _: (_extent(counts, offsets),)) if self.rank == root else None
        return self._post("gatherv", array, out, options, root=root, output_blocks=(counts, offsets))

    def iscatterv(
        self,
        array: Array,
        out: Array,
        root: int = 0,
        *,
        counts: Sequence[int] = (),
        offsets: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Request:
        """Like `iscatter`, but block i has `counts[i]` elements at `offsets[i]`. Only `root` needs those."""
        array = array if self.rank == root else None
        return self._post("scatterv", array, out, options, root=root, input_blocks=(counts, offsets))

    def ialltoallv(
        self,
        array: Array,
        out: Array = None,
        *,
        counts: Sequence[int],
        out_counts: Sequence[int],
        offsets: Sequence[int] | None = None,
        out_offsets: Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Request:
        """Sends `counts[i]` elements to rank i, and receives `out_counts[i]` from it."""
        out = _output(out, array, lambda _: (_extent(out_counts, out_offsets),))
        return self._post(
            "alltoallv", array, out, options, input_blocks=(counts, offsets), output_blocks=(out_counts, out_offsets)
        )

    def ireduce_scatterv(
        self, array: Array, out: Array = None, op: str = "sum", *, counts: Sequence[int], **options: Unpack[Options]
    ) -> Request:
        """Like `ireduce_scatter`, but block i has `counts[i]` elements."""
        out = _output(out, array, lambda _: (_extent(counts[self.rank : self.rank + 1], None),))
        return self._post("reduce-scatterv", array, out, options, op=op, input_blocks=(counts, None))

    barrier = _blocking(ibarrier)
    fan_in = _blocking(ifan_in)
    fan_out = _blocking(ifan_out)
    bcast = _blocking(ibcast)
    allreduce = _blocking(iallreduce)
    reduce = _blocking(ireduce)
    scan = _blocking(iscan)
    exscan = _blocking(iexscan)
    allgather = _blocking(iallgather)
    gather = _blocking(igather)
    scatter = _blocking(iscatter)
    alltoall = _blocking(ialltoall)
    reduce_scatter = _blocking(ireduce_scatter)
    allgatherv = _blocking(iallgatherv)
    gatherv = _blocking(igatherv)
    scatterv = _blocking(iscatterv)
    alltoallv = _blocking(ialltoallv)
    reduce_scatterv = _blocking(ireduce_scatterv)

    def split(self, color: int | None, key: int = 0) -> Team | None:
        """Forms a team of the ranks that give the same `color`, ordered by `key` and then by rank.

        Every rank calls it. A rank whose color is None gets no team.
        """
        if color is not None and not 0 <= color < 1 << 32:
            raise ArgumentError(f"color {color} is out of range; use 0 to 2**32 - 1, or None to join no team")
        native = self._native.split(color, key)
        return None if native is None else Team(native, self.context)

    def dup(self) -> Team:
        """Forms another team of the same ranks, whose calls are ordered apart from this one's."""
        team = self.split(0)
        assert team is not None
        return team

    def abort(self) -> None:
        """Fails the team on every rank. It returns at once."""
        self._native.abort()

    def shrink(self, timeout: float | None = None) -> Team:
        """Forms a team of the survivors of a fault, in their old order. Every survivor calls it.

        Ranks that live but do not call are left out after `timeout` seconds, or else after the team's timeout.
        """
        return Team(self._native.shrink(timeout), self.context)

    def close(self) -> None:
        """Waits until every rank has closed the team. It raises the team's fault, if there has been one."""
        self._native.close()

    def _close_at_exit(self) -> None:
        self._native.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Closes the team, or aborts it if the block raised an exception."""
        if kind is None:
            self.close()
        else:
            self.abort()
            self._native.release()

    def __repr__(self) -> str:
        return f"<outboard.Team rank {self.rank} of {self.size}>"

    def _post(
        self,
        collective: str,
        array: Array,
        out: Array,
        options: Options,
        *,
        op: str | None = None,
        root: int = 0,
        input_blocks: _Blocks | None = None,
        output_blocks: _Blocks | None = None,
    ) -> Request:
        """Posts a collective. `array` or `out` is None on a rank that has no input or no output."""
        if options and (unknown := options.keys() - Options.__optional_keys__):
            raise TypeError(f"{collective} got an unexpected keyword argument {min(unknown)!r}")
        target = None if out is None else operand(out, "array" if out is array else "out", is_written=True)
        source = target if array is out else None if array is None else operand(array, "array", is_written=False)
        typed = source or target
        if typed is None and collective not in ("barrier", "fan-in", "fan-out"):
            raise ArgumentError(f"{collective} needs an array, and was given None")
        if source and target and source is not target and _kind(source) != _kind(target):
            raise ArgumentError(f"`array` holds {_kind(source)} and `out` holds {_kind(target)}; use one type")

        dtype, scale = "u8", typed.view.itemsize if typed else 1
        if typed and op is not None:
            (dtype, op), scale = reduction(options.get("dtype") or _reducible(typed), op), 1
        inward, outward = source.range if source else NO_BYTES, target.range if target else NO_BYTES
        whole = in_place(collective, inward, outward, self.rank, self.size) if source and target else None
        native = self._native.post(
            collective,
            inward if whole is None else None,
            outward if whole is None else whole,
            (source, target),
            dtype,
            op or "sum",
            root,
            input_blocks and _scaled(input_blocks, scale),
            output_blocks and _scaled(output_blocks, scale),
            options.get("algorithm"),
            options.get("timeout"),
        )
        return Request(native, out, self.context)


def _either(out: Array, array: Array) -> Array:
    return array if out is None else out


def _output(out: Array, array: Array, reshape: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Array:
    """`out`, or else a new array with the element type of `array` and a shape that follows from its shape."""
    if out is not None:
        return out
    import numpy as np  # noqa: PLC0415 - PyTorch programs, and those with other buffers, never need NumPy.

    like = np.asarray(operand(array, "array", is_written=False).view)
    return np.zeros(reshape(like.shape), like.dtype)


def _kind(array: Operand) -> str:
    return element_type(array) or repr(array.format)


def _reducible(array: Operand) -> str:
    dtype = element_type(array)
    if dtype is None:
        raise ArgumentError(
            f"elements of format {array.view.format!r} cannot be reduced; use integers, floats or complex numbers "
            "in this machine's byte order, or name their type in `dtype`"
        )
    return dtype


def _extent(counts: Sequence[int], offsets: Sequence[int] | None) -> int:
    """The number of elements up to the end of the last block."""
    counts, offsets = _scaled((counts, offsets), 1)
    return sum(counts) if offsets is None else max(map(operator.add, counts, offsets), default=0)


def _scaled(blocks: _Blocks, scale: int) -> _Blocks:
    def scaled(numbers: Sequence[int]) -> list[int]:
        products = [operator.index(number) * scale for number in numbers]
        if not all(0 <= product < 1 << 63 for product in products):
            raise ArgumentError("a count or an offset is negative, or more than can be addressed")
        return products

    counts, offsets = blocks
    return scaled(counts), None if offsets is None else scaled(offsets)
