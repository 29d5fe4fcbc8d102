from collections.abc import Callable, Sequence
from typing import TypeAlias, final

_Range: TypeAlias = tuple[int, int]
_Table: TypeAlias = tuple[Sequence[int], Sequence[int] | None]
_Peers: TypeAlias = tuple[int, int, Callable[[bytes], Sequence[bytes]]]

VERSION: str

@final
class Buffer:
    def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Request:
    is_running: bool
    def test(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> bool: ...
    def test_or_call(self, callback: Callable[[], object]) -> bool: ...
    def is_released(self) -> bool: ...

@final
class Team:
    rank: int
    size: int
    agents: int
    fabric: str
    former_ranks: list[int] | None
    def post(
        self,
        collective: str,
        input: _Range | None,
        output: _Range,
        owner: object,
        dtype: str = "u8",
        op: str = "sum",
        root: int = 0,
        input_blocks: _Table | None = None,
        output_blocks: _Table | None = None,
        algorithm: str | None = None,
        timeout: float | None = None,
    ) -> Request: ...
    def split(self, color: int | None, key: int) -> Team | None: ...
    def shrink(self, timeout: float | None) -> Team: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...
    def release(self) -> None: ...

@final
class Context:
    progress: str
    link: str
    is_connected: bool
    ranks_without_agent: str | None
    buffer_count: int
    def __new__(
        cls,
        agent: str | None,
        progress: str | None,
        link: str | None,
        fabric: str | None,
        local_rank: int | None,
        combine: str | None,
    ) -> Context: ...
    def team(self, peers: _Peers | None, timeout: float | None, fabric: str | None) -> Team: ...
    def allocate(self, bytes: int) -> Buffer: ...
    def detach_requests(self) -> None: ...
    def owns(self, address: int) -> bool: ...
    def release(self) -> None: ...

def init(
    candidate: Context | None, peers: _Peers | None, timeout: float | None, fabric: str | None
) -> tuple[Context | None, Team]: ...
def address_of(view: memoryview) -> int: ...
def wait_any(requests: Sequence[Request], timeout: float | None) -> int | None: ...
def wait_for_contexts(seconds: float) -> None: ...
