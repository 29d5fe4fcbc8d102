"""Requests, and the ways to wait for them."""

import builtins
from collections.abc import Generator, Sequence
from typing import Any

from outboard import _native
from outboard._errors import ArgumentError


class Request:
    """A collective that is running. It keeps its arrays alive, even if it is dropped.

    Leave the arrays alone until `test`, `wait` or `await` has said that it has finished. Only then is the output
    sure to be written.
    """

    __slots__ = ("_context", "_native", "_result")

    def __init__(self, native: _native.Request, result: object, context: object) -> None:
        # At exit, the context is where unfinished requests are found.
        self._context = context
        self._native = native
        self._result = result

    def test(self) -> bool:
        """Says whether it has finished, or raises its error. It never waits."""
        return self._native.test()

    def wait(self, timeout: float | None = None) -> Any:
        """Waits until it has finished, and returns the output, or None on a rank that has no output.

        After `timeout` seconds it raises the built-in `TimeoutError`, and the request goes on.
        """
        if not self._native.wait(timeout):
            raise builtins.TimeoutError(f"the request is still running after {timeout} s; wait again, or abort")
        return self._result

    def is_released(self) -> bool:
        """Says whether nothing will touch its arrays again. After an abort, that can take until the agent answers."""
        return self._native.is_released()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._wait_in_asyncio().__await__()

    async def _wait_in_asyncio(self) -> Any:
        import asyncio  # noqa: PLC0415 - It is slow to import, and whoever awaits has imported it.

        loop, is_due = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            # The task may have been cancelled, and its loop closed, since it asked to be woken.
            if not loop.is_closed():
                loop.call_soon_threadsafe(is_due.set)

        while not self._native.test_or_call(wake):
            # The library keeps one waker for a request, so a second task that awaits it looks again by itself.
            timer = loop.call_later(0.05, is_due.set)
            try:
                await is_due.wait()
            finally:
                timer.cancel()
            is_due.clear()
        return self._result


def wait_any(requests: Sequence[Request], timeout: float | None = None) -> int:
    """Waits until one of `requests` has finished or failed, and returns its index. Its `wait` then returns at once.

    After `timeout` seconds it raises the built-in `TimeoutError`, and the requests go on.
    """
    if not requests:
        raise ArgumentError("there is no request to wait for")
    index = _native.wait_any([request._native for request in requests], timeout)
    if index is None:
        raise builtins.TimeoutError(f"all {len(requests)} requests are still running after {timeout} s")
    return index
