"""The exceptions, each of which carries its cause and the ranks that it names."""

from collections.abc import Sequence


class Error(RuntimeError):
    """The base of outboard's exceptions.

    `cause` is a word for programs to test, such as "rank_died". `ranks` holds the ranks of the team that are to
    blame, or the lowest eight of them.
    """

    def __init__(self, message: str, cause: str = "system", ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.cause = cause
        self.ranks = tuple(ranks)

    @property
    def rank(self) -> int | None:
        """The first of `ranks`, if the error names any."""
        return self.ranks[0] if self.ranks else None


class ArgumentError(Error, ValueError):
    """An argument or a setting is wrong. Nothing was posted, so the team is unharmed."""

    def __init__(self, message: str, cause: str = "argument", ranks: Sequence[int] = ()) -> None:
        super().__init__(message, cause, ranks)


class AgentError(Error):
    """This rank's own agent cannot be reached, has refused it, or is gone."""


class FormationError(Error):
    """A team could not form."""


class TeamError(Error):
    """The team has failed on every rank. Its survivors can shrink it."""


class MismatchError(TeamError):
    """Two ranks made different calls."""


class PeerLostError(TeamError):
    """A rank or its agent has died, has left, or cannot be reached."""


class LateRankError(TeamError):
    """A collective timed out. `ranks` holds those that had not posted it."""


class AbortedError(TeamError):
    """A rank aborted the team."""


class ExcludedError(TeamError):
    """A shrink has left this rank out, or may have."""


_CLASSES: dict[str, type[Error]] = {
    **dict.fromkeys(["argument", "setting"], ArgumentError),
    **dict.fromkeys(["no_agent", "refused", "agent_lost"], AgentError),
    **dict.fromkeys(["system", "forked", "too_many_requests"], Error),
    **dict.fromkeys(["rank_died", "rank_left", "agent_died", "agent_unreachable"], PeerLostError),
    **dict.fromkeys(["no_quorum", "excluded"], ExcludedError),
    "handover_failed": PeerLostError,
    "formation": FormationError,
    "mismatch": MismatchError,
    "timeout": LateRankError,
    "aborted": AbortedError,
}


def make(cause: str, message: str, ranks: Sequence[int]) -> Error:
    """Makes the exception for an error of the extension module. Any cause not listed above is a fault of the team."""
    return _CLASSES.get(cause, TeamError)(message, cause, ranks)
