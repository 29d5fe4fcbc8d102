"""Has FSDP2 make its communication buffers in library memory.

FSDP2 allocates a new tensor for each all-gather and reduce-scatter, so none of them comes back to be moved. It has a
hook for this, but a script would have to set it on every module. So this replaces the private method that the hook
would override. If a release of torch lacks that method, the buffers are staged like any other tensor.
"""

import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from outboard._context import Context
from outboard._errors import Error
from outboard.torch._memory import MOST_BUFFERS, temporary

_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_collectives"

_context: weakref.ref[Context] | None = None


def allocate_from(context: Context) -> None:
    """Serves FSDP2's buffers from `context` from now on, if the program has imported FSDP2."""
    global _context  # noqa: PLW0603
    mixin: Any = getattr(sys.modules.get(_MODULE), "DefaultAllocMixin", None)
    if not hasattr(mixin, "allocate"):
        return
    if _context is None:
        original = mixin.allocate

        def allocate(self: object, size: Sequence[int], *args: Any, **kwargs: Any) -> Any:
            is_known_call = not args and kwargs.keys() == {"dtype", "device"}
            tensor = _allocate(size, **kwargs) if is_known_call else None
            return original(self, size, *args, **kwargs) if tensor is None else tensor

        mixin.allocate = allocate
    _context = weakref.ref(context)


def _allocate(size: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    if torch.compiler.is_compiling() or torch.device(device).type != "cpu":
        return None
    context = _context() if _context else None
    try:
        has_room = context is not None and context._native.buffer_count < MOST_BUFFERS
        return temporary(context._native, size, dtype) if context and has_room else None
    except Error:
        return None
