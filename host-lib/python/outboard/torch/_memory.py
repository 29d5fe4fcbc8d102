"""Decides how the agent reaches each tensor of a collective.

A tensor in a library buffer is used where it is, and so is a small one, which the library copies by itself. A tensor
that comes back is moved into a library buffer for good. Any other is staged: the rank copies it through a temporary
library buffer, which is several times as fast as the agent's cross-process copy.
"""

import contextlib
import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from outboard import _native
from outboard._errors import ArgumentError, Error
from outboard._operands import NO_BYTES, Range
from outboard.torch import _storage

# The library copies operands of up to this size by itself.
SMALL_BYTES = 16 << 10
# Long-lived tensors get at most this many buffers, which leaves most of the agent's quota for calls in flight.
MOST_BUFFERS = 1024
# A storage that is this many times as large as the part in use stays where it is.
_LARGEST_SHARE = 4

_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)


def moves_tensors() -> bool:
    """Reads `OUTBOARD_TORCH_MOVE`."""
    value = os.environ.get("OUTBOARD_TORCH_MOVE", "").strip().lower()
    if value not in ("", "1", "on", "true", "yes", "0", "off", "false", "no"):
        raise ArgumentError(f"OUTBOARD_TORCH_MOVE is {value!r}; use 1 or 0", "setting")
    return value not in ("0", "off", "false", "no")


def check(tensor: torch.Tensor) -> None:
    """Refuses a tensor whose elements are not plain values in host memory."""
    if not isinstance(tensor, torch.Tensor):
        raise ArgumentError(f"a collective takes tensors, and was given a {type(tensor).__name__}")
    if not tensor.is_cpu:
        raise ArgumentError(
            f"the tensor is on the device {tensor.device}, and outboard works only on host memory; "
            "move it with `.cpu()`, or give it to a process group of another backend, such as nccl"
        )
    if tensor.layout is not torch.strided:
        raise ArgumentError(f"the tensor has the layout {tensor.layout}, which outboard lacks; use `.to_dense()`")
    if tensor.is_quantized or tensor.is_nested:
        raise ArgumentError("outboard lacks quantized and nested tensors; convert it to an ordinary tensor first")


def temporary(context: _native.Context, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised tensor, which is in a library buffer unless it is small or the agent's quota is used up."""
    size = math.prod(shape) * dtype.itemsize
    if size > SMALL_BYTES:
        with contextlib.suppress(Error):
            buffer: Any = context.allocate(size)
            return torch.frombuffer(buffer, dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


class Operands:
    """The memory of one call: what must live until it ends, and what must be copied out afterwards."""

    __slots__ = ("_context", "_may_move", "copies", "held")

    def __init__(self, context: _native.Context, may_move: bool) -> None:
        self._context, self._may_move = context, may_move
        self.held: list[object] = []
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        """Pairs of a destination and its source."""

    def direct(self, tensor: torch.Tensor, is_bucket: bool = False) -> Range | None:
        """The tensor's own memory, if the agent is to use that."""
        if type(tensor) not in _ORDINARY_TYPES or not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            return None
        size = tensor.nbytes
        if size == 0:
            return NO_BYTES
        storage = tensor.untyped_storage()
        if storage.nbytes() < tensor.storage_offset() * tensor.itemsize + size:
            raise ArgumentError("the tensor's storage has been freed or made smaller; resize it first")
        # A small part of a large storage is staged, since the storage could be moved while the call runs.
        is_reachable = storage.nbytes() <= SMALL_BYTES or self._context.owns(tensor.data_ptr())
        if not (is_reachable or self._move(tensor, is_bucket)):
            return None
        self.held.append(storage)
        return tensor.data_ptr(), size

    def staged(self, tensors: Sequence[torch.Tensor], *, is_read: bool, is_written: bool) -> Range:
        """A copy of `tensors`, end to end."""
        size = sum(tensor.nbytes for tensor in tensors)
        with torch.inference_mode():
            flat = temporary(self._context, (size // tensors[0].itemsize,), tensors[0].dtype)
            parts = [flat] if len(tensors) == 1 else flat.split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                shaped = part.view(tensor.shape)
                if is_read:
                    shaped.copy_(tensor)
                if is_written:
                    self.copies.append((tensor, shaped))
        self.held.append(flat)
        return flat.data_ptr(), size

    def place(self, tensors: Sequence[torch.Tensor], *, is_read: bool, is_written: bool) -> Range:
        """The memory that the agent uses for `tensors`, end to end."""
        direct = self.direct(tensors[0]) if len(tensors) == 1 else None
        return direct or self.staged(tensors, is_read=is_read, is_written=is_written)

    def copy_out(self) -> None:
        """Brings the staged results home."""
        if self.copies:
            # Like torch's own backends, this is hidden from autograd and leaves version counters alone.
            with torch.inference_mode():
                for tensor, staged in self.copies:
                    (tensor.data if type(tensor) in _ORDINARY_TYPES else tensor).copy_(staged)

    def _move(self, tensor: torch.Tensor, is_bucket: bool) -> bool:
        """Moves the storage into a library buffer, if it has come back and nothing else knows its address."""
        # Torch keeps a storage's Python object, and so its attributes, for as long as the storage lives.
        storage = tensor.untyped_storage()
        marks = vars(storage)
        if not self._may_move or tensor.nbytes * _LARGEST_SHARE < storage.nbytes():
            return False
        has_come_back, marks["_outboard_seen"] = "_outboard_seen" in marks, True
        # A storage that has left its buffer is being resized, and would leave the next one too.
        if marks.get("_outboard_context") == id(self._context) or self._context.buffer_count >= MOST_BUFFERS:
            return False
        if is_bucket:
            is_safe = _storage.can_move()
        else:
            is_safe = has_come_back and _storage.can_move_any() and _storage.is_sole_user(tensor)
        if not (is_safe and _storage.is_movable(tensor)):
            return False
        try:
            buffer = self._context.allocate(storage.nbytes())
        except Error:
            # The agent's quota is used up, so the tensor is staged.
            return False
        self.held.append(_storage.move(tensor, buffer))
        marks["_outboard_context"] = id(self._context)
        return True
