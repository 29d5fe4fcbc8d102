"""The process group: each collective of torch.distributed in terms of the team's."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

import outboard
from outboard import _exit, _native
from outboard._errors import ArgumentError, Error
from outboard._operands import NO_BYTES, Range, in_place
from outboard.torch import _fsdp, _memory
from outboard.torch._arguments import Options, blocks_of, one, one_list, per_rank, reduction_of, same_type
from outboard.torch._frames import is_called_by_reducer, never_compiled
from outboard.torch._memory import Operands
from outboard.torch._store import StoreBootstrap
from outboard.torch._work import Work, Works

_CPU = torch.device("cpu")
_Tensors: TypeAlias = Sequence[Tensor]

_groups: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


class Formed(NamedTuple):
    """The `pg_options` of a group whose team exists already."""

    team: outboard.Team


def create(options: Any, backend_options: object) -> ProcessGroup:
    """Makes a group for `init_process_group` or `new_group`."""
    team = backend_options.team if isinstance(backend_options, Formed) else None
    ranks = options.global_ranks_in_group
    return ProcessGroup(options.store, options.group_rank, options.group_size, options.timeout, ranks, team)


def open_groups() -> list[ProcessGroup]:
    """The groups of this process that have not been shut down."""
    return list(_groups)


class _Call(NamedTuple):
    """One request, as `_native.Team.post` takes it."""

    collective: str
    source: Range | None
    target: Range
    dtype: str = "u8"
    op: str = "sum"
    root: int = 0
    input_blocks: tuple[list[int], None] | None = None
    output_blocks: tuple[list[int], None] | None = None


@never_compiled
class ProcessGroup(dist.ProcessGroup):
    """A team, as torch.distributed sees it. An inner gloo group carries the point-to-point calls.

    Every method checks all its arguments before it posts anything, so a refused call leaves the team unharmed.
    """

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        timeout: timedelta,
        global_ranks: Sequence[int] = (),
        team: outboard.Team | None = None,
    ) -> None:
        # Only this form of the constructor makes an object whose methods C++ finds in Python.
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._may_move = _memory.moves_tensors()
        self.timeout = timeout
        self._store = store
        if team is None:
            bootstrap = StoreBootstrap(store, rank, size, timeout)
            team = outboard.init(rank=rank, size=size, allgather=bootstrap.allgather, timeout=timeout.total_seconds())
            store = bootstrap.store
        self.team = team
        self._rank, self._size, self._context = rank, size, team.context._native
        is_subgroup = list(global_ranks) not in ([], list(range(size)))
        self.works = Works(f"in a group whose ranks are the global ranks {list(global_ranks)}" if is_subgroup else "")
        self._gloo = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
        self._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self._register_backend(_CPU, dist.ProcessGroup.BackendType.GLOO, self._gloo)
        _groups.add(self)
        _exit.register(self)

    def getBackendName(self) -> str:  # noqa: N802 - C++ looks for this name.
        return "outboard"

    def get_group_store(self) -> dist.Store:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return _Backend(super()._get_backend(device), self)

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        super().set_timeout(timeout)

    def abort(self) -> None:
        self.team.abort()

    def shutdown(self) -> None:
        """Finishes this rank's collectives, and closes the team without waiting for the other ranks."""
        _groups.discard(self)
        self.works.finish()
        self.team._native.release()

    _close_at_exit = shutdown

    def __repr__(self) -> str:
        return f"<outboard process group, rank {self._rank} of {self._size}>"

    def barrier(self, opts: Any = None, **named: Any) -> Work:
        earlier = list(self.works.unfinished)
        return self._post([_Call("barrier", None, NO_BYTES)], self._operands(), [], Options(opts, named), earlier)

    def broadcast(self, tensors: Any, opts: Any = None, **named: Any) -> Work:
        tensor, options, operands = one(tensors), Options(opts, named), self._operands()
        is_root = options.root == self._rank
        memory = operands.place([tensor], is_read=is_root, is_written=not is_root)
        return self._post([_Call("bcast", None, memory, root=options.root)], operands, [tensor], options)

    def allreduce(self, tensors: Any, opts: Any = None, **named: Any) -> Work:
        return self._allreduce([one(tensors)], Options(opts, named), is_called_by_reducer())

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any = None) -> Work:
        return self._allreduce([one(tensor) for tensor in tensors], Options(opts), is_bucket=False)

    def _allreduce(self, tensors: list[Tensor], options: Options, is_bucket: bool) -> Work:
        operands, calls = self._operands(), []
        for tensor in tensors:
            dtype, op = reduction_of(tensor, options)
            memory = operands.direct(tensor, is_bucket) or operands.staged([tensor], is_read=True, is_written=True)
            calls.append(_Call("allreduce", None, memory, dtype, op))
        return self._post(calls, operands, tensors, options)

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None, **named: Any) -> Work:
        tensor, options, operands = one(tensors), Options(opts, {"op": op, **named}), self._operands()
        reduction, root = reduction_of(tensor, options), options.root
        memory = operands.place([tensor], is_read=True, is_written=root == self._rank)
        return self._post([_Call("reduce", None, memory, *reduction, root)], operands, [tensor], options)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        outputs, operands = one_list(output_tensors), self._operands()
        call = self._allgather(operands, per_rank(outputs, self._size), one(input_tensors))
        return self._post([call], operands, outputs, Options(opts, named))

    def allgather_coalesced(self, output_lists: Sequence[_Tensors], inputs: _Tensors, opts: Any = None) -> Work:
        operands = self._operands()
        if len(output_lists) != self._size or any(len(outputs) != len(inputs) for outputs in output_lists):
            raise ArgumentError(f"give a list of {len(inputs)} outputs for each of the {self._size} ranks")
        calls = [
            self._allgather(operands, [one(outputs[index]) for outputs in output_lists], one(tensor))
            for index, tensor in enumerate(inputs)
        ]
        return self._post(calls, operands, [tensor for outputs in output_lists for tensor in outputs], Options(opts))

    def _allgather(self, operands: Operands, outputs: list[Tensor], tensor: Tensor) -> _Call:
        call, sizes = self._between("allgather", operands, [tensor], outputs), [output.nbytes for output in outputs]
        return call if len(set(sizes)) == 1 else call._replace(collective="allgatherv", output_blocks=(sizes, None))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        _fsdp.allocate_from(self.team.context)
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        operands = self._operands()
        calls = [
            self._between("allgather", operands, [one(tensor)], [one(output)], is_whole=True)
            for output, tensor in zip(outputs, inputs, strict=True)
        ]
        return self._post(calls, operands, list(outputs), Options(opts))

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        options = Options(opts, named)
        is_root = options.root == self._rank
        outputs = per_rank(one_list(output_tensors), self._size, are_equal=True) if is_root else []
        return self._rooted("gather", [one(input_tensors)], outputs, options)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        options = Options(opts)
        return self._rooted("gather", [one(input)], [one(output)] if options.root == self._rank else [], options)

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        options = Options(opts, named)
        is_root = options.root == self._rank
        inputs = per_rank(one_list(input_tensors), self._size, are_equal=True) if is_root else []
        return self._rooted("scatter", inputs, [one(output_tensors)], options)

    def _rooted(self, collective: str, inputs: list[Tensor], outputs: list[Tensor], options: Options) -> Work:
        operands = self._operands()
        call = self._between(collective, operands, inputs, outputs)._replace(root=options.root)
        return self._post([call], operands, outputs, options)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None, **named: Any) -> Work:
        output, inputs = one(output_tensors), per_rank(one_list(input_tensors), self._size)
        options, operands, counts = Options(opts, named), self._operands(), [tensor.numel() for tensor in inputs]
        dtype, op = reduction_of(output, options)
        call = self._between("reduce-scatter", operands, inputs, [output])._replace(dtype=dtype, op=op)
        if len(set(counts)) > 1:
            call = call._replace(collective="reduce-scatterv", input_blocks=(counts, None))
        return self._post([call], operands, [output], options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any = None) -> Work:
        options, operands, calls = Options(opts), self._operands(), []
        for output, tensor in zip(outputs, inputs, strict=True):
            dtype, op = reduction_of(one(output), options)
            call = self._between("reduce-scatter", operands, [one(tensor)], [output], is_whole=True)
            calls.append(call._replace(dtype=dtype, op=op))
        return self._post(calls, operands, list(outputs), options)

    def alltoall(self, output_tensors: _Tensors, input_tensors: _Tensors, opts: Any = None) -> Work:
        inputs, outputs = per_rank(input_tensors, self._size), per_rank(output_tensors, self._size)
        sizes = [tensor.nbytes for tensor in inputs], [tensor.nbytes for tensor in outputs]
        return self._alltoall(inputs, outputs, *sizes, Options(opts))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        opts: Any = None,
        **named: Any,
    ) -> Work:
        sent = blocks_of(one(input), input_split_sizes, self._size)
        received = blocks_of(one(output), output_split_sizes, self._size)
        return self._alltoall([input], [output], sent, received, Options(opts, named))

    def _alltoall(
        self, inputs: list[Tensor], outputs: list[Tensor], sent: list[int], received: list[int], options: Options
    ) -> Work:
        # One rank's blocks may be equal while another's are not, so every rank uses the general form.
        operands = self._operands()
        call = self._between("alltoallv", operands, inputs, outputs)
        call = call._replace(input_blocks=(sent, None), output_blocks=(received, None))
        return self._post([call], operands, outputs, options)

    # Other releases of torch have other names for the same methods.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _operands(self) -> Operands:
        return Operands(self._context, self._may_move)

    def _between(
        self, collective: str, operands: Operands, inputs: list[Tensor], outputs: list[Tensor], is_whole: bool = False
    ) -> _Call:
        """A call from `inputs` to `outputs`, each end to end. `is_whole` checks that one is a block of the other."""
        same_type([*inputs, *outputs])
        if is_whole:
            block, whole = (inputs[0], outputs[0]) if collective == "allgather" else (outputs[0], inputs[0])
            if block.numel() * self._size != whole.numel():
                raise ArgumentError(
                    f"{collective} of {block.numel()} elements for each of {self._size} ranks needs a tensor of "
                    f"{block.numel() * self._size}, and was given one of {whole.numel()}"
                )
        target = operands.place(outputs, is_read=False, is_written=True) if outputs else NO_BYTES
        source = operands.place(inputs, is_read=True, is_written=False) if inputs else NO_BYTES
        if source[0] < target[0] + target[1] and target[0] < source[0] + source[1]:
            if memory := in_place(collective, source, target, self._rank, self._size):
                return _Call(collective, None, memory)
            source = operands.staged(inputs, is_read=True, is_written=False)
        return _Call(collective, source, target)

    def _post(
        self,
        calls: list[_Call],
        operands: Operands,
        result: list[Tensor],
        options: Options,
        earlier: Sequence[Work] = (),
    ) -> Work:
        post, seconds = self.team._native.post, (options.timeout or self.timeout).total_seconds()
        requests: list[_native.Request] = []
        while len(requests) < len(calls):
            collective, source, target, dtype, op, root, sent, received = calls[len(requests)]
            try:
                requests.append(
                    post(collective, source, target, operands.held, dtype, op, root, sent, received, None, seconds)
                )
            except outboard.TeamError as error:
                raise copy.copy(self.works.failed(error)) from None
            except Error as error:
                if error.cause != "too_many_requests" or not _wait_for_a_slot(requests):
                    raise
        return Work(self.works, requests, operands, result, earlier)


def _wait_for_a_slot(posted: list[_native.Request]) -> bool:
    """Waits until a request of any group has ended. It is false if the requests in flight are not those of groups."""
    works = [work for group in open_groups() for work in list(group.works.unfinished)]
    requests = [*posted, *(request for work in works for request in work.requests)]
    was_running = [request for request in requests if request.is_running]
    return bool(was_running) and _native.wait_any(was_running, None) is not None


class _Backend:
    """What `_get_backend` returns: the inner gloo group, without the features that would replace this group by it."""

    supports_splitting = supports_shrinking = supports_coalescing = False

    def __init__(self, gloo: Any, group: ProcessGroup) -> None:
        self._gloo, self._group = gloo, group

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gloo, name)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._group.set_timeout(timeout)

    def supports_tensor_alloc(self, _device: torch.device) -> bool:
        return True

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:  # noqa: ARG002
        return _memory.temporary(self._group._context, (size,), dtype)
