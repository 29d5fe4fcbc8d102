"""Reads and checks the arguments of a process group's methods.

Callers reach those methods in two ways. The functions of torch.distributed pass lists of tensors and an options
object. Programs that call a group directly may pass one tensor, and an operator, a root or a timeout in its place.
"""

import operator
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from outboard._errors import ArgumentError
from outboard._operands import reduction
from outboard.torch._memory import check

_OPERATORS = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "band",
    dist.ReduceOp.BOR: "bor",
    dist.ReduceOp.BXOR: "bxor",
}

_ARITHMETIC = ("sum", "avg", "prod")
_ORDERED = (*_ARITHMETIC, "min", "max")
_ALL = tuple(_OPERATORS.values())

# The library's name for each type that it reduces, and the operators that the type has.
_TYPES: dict[torch.dtype, tuple[str, Sequence[str]]] = {
    torch.bool: ("bool", [op for op in _ALL if op != "avg"]),
    **{getattr(torch, f"int{bits}"): (f"i{bits}", _ALL) for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): (f"u{bits}", _ALL) for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): (f"f{bits}", _ORDERED) for bits in (16, 32, 64)},
    torch.bfloat16: ("bf16", _ORDERED),
    torch.complex64: ("complex-f32", _ARITHMETIC),
    torch.complex128: ("complex-f64", _ARITHMETIC),
}

_UNSET = timedelta(0)
_OPERATOR_TYPES = (dist.ReduceOp, dist.ReduceOp.RedOpType)


class Options:
    """A call's operator, root and timeout, however they were passed."""

    __slots__ = ("_named", "_opts")

    def __init__(self, opts: Any, named: Mapping[str, Any] | None = None) -> None:
        if named and (unknown := named.keys() - {"op", "root", "timeout"}):
            raise TypeError(f"the collective got an unexpected keyword argument {min(unknown)!r}")
        self._opts, self._named = opts, named or {}

    @property
    def op(self) -> Any:
        op = getattr(self._opts, "reduceOp", None)
        if op is None:
            op = self._opts if type(self._opts) in _OPERATOR_TYPES else self._named.get("op")
        return dist.ReduceOp.SUM if op is None else getattr(op, "op", op)

    @property
    def root(self) -> int:
        root: int = getattr(self._opts, "rootRank", self._opts if isinstance(self._opts, int) else 0)
        return int(self._named.get("root", root))

    @property
    def timeout(self) -> timedelta | None:
        given = self._opts if isinstance(self._opts, timedelta) else self._named.get("timeout")
        timeout: timedelta | None = getattr(self._opts, "timeout", given)
        return timeout if timeout is not None and timeout > _UNSET else None


def one(tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """The tensor of an argument that is a tensor or a list of one."""
    if isinstance(tensors, (list, tuple)):
        if len(tensors) != 1:
            raise ArgumentError(f"each rank passes one tensor to this collective, and this one passed {len(tensors)}")
        tensors = tensors[0]
    tensor: Any = tensors
    check(tensor)
    return tensor  # type: ignore[no-any-return]


def one_list(lists: Sequence[Any]) -> list[Tensor]:
    """The tensors of an argument that is a list of tensors, or a list of one such list."""
    return list(lists[0] if len(lists) == 1 and not isinstance(lists[0], Tensor) else lists)


def per_rank(tensors: Sequence[Tensor], size: int, *, are_equal: bool = False) -> list[Tensor]:
    """Checks a list that has a tensor for each rank."""
    if len(tensors) != size:
        raise ArgumentError(f"the list has {len(tensors)} tensors, and needs one for each of the {size} ranks")
    checked = [one(tensor) for tensor in tensors]
    if are_equal and len({tensor.numel() for tensor in checked}) > 1:
        raise ArgumentError(f"the list's tensors must be of one size, and have {[t.numel() for t in checked]} elements")
    return checked


def same_type(tensors: Sequence[Tensor]) -> None:
    """Refuses tensors of different types."""
    for tensor in tensors:
        if tensor.dtype is not tensors[0].dtype:
            raise ArgumentError(f"the tensors must be of one type, and are {tensors[0].dtype} and {tensor.dtype}")


def reduction_of(tensor: Tensor, options: Options) -> tuple[str, str]:
    """The library's names for the tensor's type and the call's operator."""
    wanted = options.op
    op, (dtype, operators) = _OPERATORS.get(wanted), _TYPES.get(tensor.dtype, ("", ()))
    if op is None:
        names = ", ".join(known.name for known in _OPERATORS)
        raise ArgumentError(f"outboard lacks the operator {wanted.name}; use one of {names}")
    if op not in operators:
        raise ArgumentError(f"outboard lacks the operator {wanted.name} on {tensor.dtype}; convert the tensor first")
    return reduction(dtype, op)


def blocks_of(tensor: Tensor, splits: Sequence[int], size: int) -> list[int]:
    """The bytes of each rank's block, when the first dimension is cut into `splits`, or else evenly."""
    rows = tensor.shape[0] if tensor.dim() else 1
    splits = [operator.index(split) for split in splits] or [rows // size] * size
    if len(splits) != size or sum(splits) != rows or min(splits) < 0:
        raise ArgumentError(
            f"a tensor of {rows} rows cannot be cut into {list(splits)} for {size} ranks; "
            "give a split size for each rank, which together make the first dimension"
        )
    return [split * (tensor.nbytes // rows if rows else 0) for split in splits]
