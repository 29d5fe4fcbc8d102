"""Non-blocking collectives that an agent runs while Python computes.

    team = outboard.init()
    gradient = outboard.empty(1 << 20, "float32")
    request = team.iallreduce(gradient)
    compute()
    request.wait()

For PyTorch, `torch.distributed.init_process_group("outboard")` needs no import of this package.
"""

from outboard._context import Context, empty, init
from outboard._errors import (
    AbortedError,
    AgentError,
    ArgumentError,
    Error,
    ExcludedError,
    FormationError,
    LateRankError,
    MismatchError,
    PeerLostError,
    TeamError,
)
from outboard._native import VERSION as _VERSION
from outboard._request import Request, wait_any
from outboard._team import Team

__version__: str = _VERSION

__all__ = [
    "AbortedError",
    "AgentError",
    "ArgumentError",
    "Context",
    "Error",
    "ExcludedError",
    "FormationError",
    "LateRankError",
    "MismatchError",
    "PeerLostError",
    "Request",
    "Team",
    "TeamError",
    "empty",
    "init",
    "wait_any",
]
