"""How the backend's methods relate to the Python frames that call them."""

import inspect
import sys
from types import FrameType
from typing import Any, TypeVar

import torch

_Class = TypeVar("_Class", bound=type)


def never_compiled(cls: _Class) -> _Class:
    """Keeps `torch.compile` out of the methods that torch calls, as it is out of those of a backend in C++."""
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("__") and hasattr(cls.__mro__[1], name):
            try:
                # The public call below imports the whole compiler, which takes seconds.
                frames: Any = torch._C._dynamo.eval_frame
                skip = frames._FrameAction.SKIP
                frames.set_code_exec_strategy(method.__code__, frames._FrameExecStrategy(skip, skip))
            except (AttributeError, TypeError):
                setattr(cls, name, torch.compiler.disable(method))
    return cls


def is_called_by_reducer() -> bool:
    """Whether DDP's reducer has called the method that asks, so that its tensor is a gradient bucket.

    The reducer is C++ code that the autograd engine runs, so no frame of the program lies between the two.
    """
    caller = sys._getframe(1).f_back
    return caller is not None and caller.f_code.co_name == "_engine_run_backward"


def is_called_by_power_sgd() -> bool:
    """Whether torch's PowerSGD hook has called the method that asks.

    That hook posts collectives from the callbacks of futures, while autograd posts those of the next bucket. They are
    in the same order on every rank only if each future is complete when the hook gets it.
    """
    caller: FrameType | None = sys._getframe(1).f_back
    while caller is not None and not caller.f_globals.get("__name__", "").endswith(".powerSGD_hook"):
        caller = caller.f_back
    return caller is not None
