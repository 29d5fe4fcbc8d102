"""Closes teams and contexts when the process exits.

The other ranks take a process that exits with an open team for dead, and in `thread` mode they may still need its
progress thread. So a program that ends without closing anything gets an orderly close here.
"""

import multiprocessing.util
import os
import sys
import weakref
from typing import Protocol

from outboard import _native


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
    # After an uncaught exception the process exits at once, and the other ranks are told that it died.
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        return
    for closable in reversed(list(_open[os.getpid()])):
        closable._close_at_exit()
    _native.wait_for_contexts()
