"""Closes teams and contexts when the process exits.

The other ranks take a process that exits with an open team for dead. They may also still need its unfinished requests,
and in `thread` mode its progress thread. So a program that ends without closing anything gets an orderly close here.
Nothing here waits for other ranks: the extension module does that later, once it knows that the exit status is 0.
"""

import multiprocessing
import multiprocessing.util
import os
import weakref
from typing import Protocol

from outboard import _native

# A forked worker of `multiprocessing` ends in a way that hides its status, so it waits in any case, but not for long.
_WORKER_SECONDS = 10


class Closable(Protocol):
    """A process group, a team or a context."""

    def _close_at_exit(self) -> None: ...


# Newer objects close first, since they depend on older ones. A forked child starts with a list of its own.
_open: dict[int, weakref.WeakKeyDictionary[Closable, None]] = {}


def register(closable: Closable) -> None:
    """Has `closable` closed at exit, if it still exists then."""
    process = os.getpid()
    if process not in _open:
        _open[process] = weakref.WeakKeyDictionary()
        # Unlike `atexit`, this also runs in the workers that `multiprocessing` forks, and in no other process.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=0)
    _open[process][closable] = None


def _close_all() -> None:
    closables = list(_open[os.getpid()])
    for closable in closables:
        if isinstance(native := getattr(closable, "_native", None), _native.Context):
            native.detach_requests()
    for closable in reversed(closables):
        closable._close_at_exit()
    if multiprocessing.parent_process() is not None and multiprocessing.get_start_method() != "spawn":
        _native.wait_for_contexts(_WORKER_SECONDS)
