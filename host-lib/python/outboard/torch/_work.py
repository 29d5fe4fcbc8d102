"""The handle of a running collective, and the thread that completes its future."""

from __future__ import annotations

import contextlib
import copy
import queue
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from outboard import _native
from outboard._errors import Error
from outboard.torch._frames import is_called_by_power_sgd, never_compiled
from outboard.torch._memory import Operands

# With more unfinished works than this, each new one first finishes those that nobody has waited for.
_FEW_WORKS = 32

_this_thread = threading.local()


class Works:
    """A process group's unfinished works, its fault, and the thread that completes its futures.

    The thread starts with the first future that is not complete at once. It sleeps in `wait`, and takes the works in
    the order of their calls.
    """

    def __init__(self, note: str) -> None:
        self.unfinished: dict[Work, None] = {}
        self.fault: Error | None = None
        self._note = note
        self._futures: queue.SimpleQueue[Work | None] | None = None
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def add(self, work: Work) -> None:
        if len(self.unfinished) > _FEW_WORKS:
            for oldest in list(self.unfinished):
                if not oldest.is_completed():
                    break
        self.unfinished[work] = None

    def failed(self, error: Error) -> Error:
        """Records the team's fault, and returns it in the words for this group."""
        # Errors are kept and raised as copies, since a traceback would keep the caller's frames alive.
        message = f"{error} ({self._note})" if self._note and error.ranks else str(error)
        if error.cause == "timeout":
            message += "; raise the process group's timeout if that is to be expected"
        error = type(error)(message, error.cause, error.ranks)
        self.fault = self.fault or error
        return error

    def complete_later(self, work: Work) -> None:
        with self._starting:
            if self._futures is None:
                self._futures = queue.SimpleQueue()
                self._thread = threading.Thread(
                    target=_complete_futures, args=(self._futures,), name="outboard-futures", daemon=True
                )
                self._thread.start()
            self._futures.put(work)

    def finish(self) -> None:
        """Waits for every unfinished work, and ends the thread."""
        for work in list(self.unfinished):
            with contextlib.suppress(Error):
                work.wait()
        with self._starting:
            futures, thread, self._futures = self._futures, self._thread, None
        if futures is not None and thread is not None:
            futures.put(None)
            if thread is not threading.current_thread():
                thread.join()


def _complete_futures(futures: queue.SimpleQueue[Work | None]) -> None:
    _this_thread.completes_futures = True
    while (work := futures.get()) is not None:
        work._complete_future()
        del work


@never_compiled
class Work(dist.Work):
    """One call of torch.distributed, which is one request or several."""

    def __init__(
        self,
        works: Works,
        requests: Sequence[_native.Request],
        operands: Operands,
        result: list[torch.Tensor],
        earlier: Sequence[Work] = (),
    ) -> None:
        """The work also finishes `earlier`, as a barrier must."""
        super().__init__()
        self.requests = requests
        self._works, self._result, self._earlier = works, result, earlier
        self._operands: Operands | None = operands
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._promise: torch.futures.Future[Any] | None = None
        self._future: torch.futures.Future[Any] | None = None
        works.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._advance(seconds):
            raise Error(f"the collective is still running after {seconds:g} s; wait again, or abort", "wait_timeout")
        if self._error is not None:
            raise copy.copy(self._error)
        return True

    def is_completed(self) -> bool:
        return self._advance(0)

    def is_success(self) -> bool:
        return self._advance(0) and self._error is None

    def exception(self) -> Exception | None:
        return self._error if self._advance(0) else None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def synchronize(self) -> None:
        """Host tensors have no stream to wait on."""

    def get_future(self) -> torch.futures.Future[Any]:
        with self._lock:
            if self._future is not None:
                return self._future
            self._promise = torch.futures.Future()
            # `set_exception` stores an exception as the value, which DDP's reducer would take for tensors and crash
            # on. An exception that a callback raises makes a future fail in earnest.
            self._future = self._promise.then(lambda promise: promise.value())
        # A callback that waits for the future of a collective of its own would otherwise wait for its own thread.
        if self._advance(0) or hasattr(_this_thread, "completes_futures") or is_called_by_power_sgd():
            self._complete_future()
        else:
            self._works.complete_later(self)
        return self._future

    def _complete_future(self) -> None:
        self._advance(None)
        promise, self._promise = self._promise, None
        assert promise is not None
        if self._error is None:
            promise.set_result(self._result)
        else:
            promise.set_exception(copy.copy(self._error))

    def _advance(self, seconds: float | None) -> bool:
        """Waits for at most `seconds`, and says whether the work has ended."""
        if self._operands is None:
            return True
        deadline, failure = time.monotonic() + seconds if seconds else 0.0, None
        try:
            for request in self.requests:
                if not request.wait(seconds and max(deadline - time.monotonic(), 0)):
                    return False
        except Error as error:
            failure = self._works.failed(error)
        if not all(work._advance(seconds and max(deadline - time.monotonic(), 0)) for work in self._earlier):
            return False
        with self._lock:
            if self._operands is not None:
                self._error = failure or _copy_out(self._operands)
                self._operands, self._earlier = None, ()
                self._works.unfinished.pop(self, None)
        return True


def _copy_out(operands: Operands) -> Exception | None:
    try:
        operands.copy_out()
    except RuntimeError as error:
        return Error(f"the result cannot be copied into the output tensor: {error}", "argument")
    return None
