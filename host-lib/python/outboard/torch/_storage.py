"""Moves a tensor's storage into a library buffer, so that the tensor and all its views are reached without a copy.

This rests on private parts of torch. Each is tried once on a tensor of our own, and if a trial fails nothing moves:
collectives then copy through library buffers, which is slower and just as correct.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# This many bytes of a c10::StorageImpl hold the fields that `_layout` looks for.
_STORAGE_BYTES = 80
_WORD_BYTES = 8


class _Layout(NamedTuple):
    """The offsets of the two fields of c10::StorageImpl that let a storage be resized."""

    resizable: int
    allocator: int


def move(tensor: torch.Tensor, buffer: Any) -> object:
    """Copies the storage of `tensor` into `buffer`, makes that its memory, and returns the owner of the old memory."""
    return _move(tensor, buffer, _layout())


def _move(tensor: torch.Tensor, buffer: Any, layout: _Layout | None) -> object:
    storage: Any = tensor.untyped_storage()
    other: Any = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    ctypes.memmove(other.data_ptr(), storage.data_ptr(), storage.nbytes())
    if layout is not None:
        # The swap exchanges these fields too, and torch has no call that sets them. Without this the storage could
        # never be resized again. With it, a resize takes new memory from torch's allocator and frees the buffer.
        for offset, size in (layout.resizable, 1), (layout.allocator, _WORD_BYTES):
            ctypes.memmove(other._cdata + offset, storage._cdata + offset, size)
    storage._swap_data_ptr_(other)
    return other


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether torch's own allocator made the storage, and NumPy has never been given its address."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared() and not tensor.is_pinned()


def is_sole_user(tensor: Any) -> bool:
    """Whether nothing but this tensor and its base holds the storage. A DLPack capsule, for one, would."""
    base = tensor._base
    holders = torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)
    # The storage's Python object is one holder. A base is held by its view and by its own Python object.
    if base is None:
        return (holders, tensor._use_count()) == (2, 1)
    return (holders, tensor._use_count(), base._use_count()) == (3, 1, 2)


def _trial(body: Callable[[], Any]) -> Callable[[], Any]:
    """Runs `body` once. A private call that is missing or has changed makes the answer None."""

    @functools.cache
    def answer() -> Any:
        try:
            with torch.inference_mode(False):
                return body()
        except (AttributeError, TypeError, RuntimeError):
            return None

    return answer


def _sample() -> torch.Tensor:
    return torch.arange(16, dtype=torch.uint8, device="cpu")


@_trial
def can_move() -> bool:
    """Whether `move` works, though the storage may lose its ability to be resized."""
    tensor, buffer = _sample(), bytearray(16)
    view = tensor[4:]
    _move(tensor, buffer, None)
    view[0] = 99
    return list(buffer[3:6]) == [3, 99, 5] and is_movable(_sample()) and not is_movable(torch.from_dlpack(_sample()))


@_trial
def can_move_any() -> bool:
    """Whether `move` keeps a storage resizable, and `is_sole_user` sees DLPack capsules."""
    tensor, base = _sample(), _sample()
    view = base[4:]
    for owner, user in (tensor, tensor), (view, view), (base, view):
        was_alone, capsule = is_sole_user(user), torch.utils.dlpack.to_dlpack(owner)
        if not was_alone or is_sole_user(user):
            return False
        del capsule
    if not can_move() or _layout() is None:
        return False
    move(tensor, bytearray(16))
    return tensor.resize_(64)[:16].equal(_sample())


@_trial
def _layout() -> _Layout | None:
    """Finds the fields by comparing storages that differ in them, and gives up unless each has one candidate."""
    samples = [_sample(), _sample(), torch.empty(16, dtype=torch.uint8, device="meta")]
    samples.append(torch.frombuffer(bytearray(16), dtype=torch.uint8))
    own, twin, meta, foreign = (ctypes.string_at(one.untyped_storage()._cdata, _STORAGE_BYTES) for one in samples)

    def word(fields: bytes, offset: int) -> int:
        return int.from_bytes(fields[offset : offset + _WORD_BYTES], "little")

    # The size is followed by a word of flags, whose last bytes are padding, and later by the allocator.
    words = range(0, _STORAGE_BYTES, _WORD_BYTES)
    sizes = [at for at in words if word(own, at) == word(meta, at) == word(foreign, at) == 16]
    if len(sizes) != 1 or sizes[0] + _WORD_BYTES not in words:
        return None
    flags_at = sizes[0] + _WORD_BYTES
    # Only the foreign storage is not resizable and has no allocator, and each device has its own allocator.
    flags = [at for at in range(flags_at, flags_at + 4) if (own[at], twin[at], meta[at], foreign[at]) == (1, 1, 1, 0)]
    allocators = [
        at
        for at in words
        if at > flags_at and word(foreign, at) == 0 != word(meta, at) != word(own, at) == word(twin, at) != 0
    ]
    return _Layout(flags[0], allocators[0]) if len(flags) == len(allocators) == 1 else None
