"""How the backend's methods relate to the Python frames that call them."""

import inspect
import sys
from types import FrameType
from typing import TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Keeps `torch.compile` out of the methods that torch calls, as it is out of those of a backend in C++."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__") and hasattr(cls.__mro__[1], name):
            setattr(cls, name, torch.compiler.disable(method))  # type: ignore[no-untyped-call]
    return cls


def is_called_by_reducer() -> bool:
    """Whether DDP's reducer has called the method that asks, so that its tensor is a gradient bucket.

    The reducer is C++ code that the autograd engine runs, so the program has no frame between the engine and the method.
    """
    caller: FrameType | None = sys._getframe(1).f_back
    while caller is not None and caller.f_globals.get("__name__") == "torch._dynamo.eval_frame":
        caller = caller.f_back
    return caller is not None and caller.f_code.co_name == "_engine_run_backward"
