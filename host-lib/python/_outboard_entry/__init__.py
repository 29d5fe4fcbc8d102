"""Registers the name "outboard" with torch.distributed.

`import torch` runs this through an entry point, and any exception here would break that import. So this package is
apart from `outboard`, which is loaded only when a process group is made.
"""

from typing import Any


def _create(options: Any, backend_options: Any) -> Any:
    from outboard.torch._group import create  # noqa: PLC0415

    return create(options, backend_options)


def register() -> None:
    """Registers the backend, if this torch has torch.distributed. Calling it again does no harm."""
    import torch.distributed as dist  # noqa: PLC0415

    if dist.is_available() and not hasattr(dist.Backend, "OUTBOARD"):
        dist.Backend.register_backend("outboard", _create, extended_api=True, devices=["cpu"])
