"""Checks the tokens of requests for files and logs."""

from collections.abc import Callable
from itertools import chain

from enginefleet.api.gpunode import Assignment, GpuNodeSpec
from enginefleet.api.tokens import matches, token_hash
from enginefleet.transfer.server import UnknownTokenError


class AssignedTokens:
    """Maps a token to the model that it belongs to. It reads the GpuNode's spec each time, so rotation is immediate."""

    def __init__(self, spec: Callable[[], GpuNodeSpec | None] = lambda: None) -> None:
        self._spec = spec

    def file_owner(self, token: str) -> str:
        return self._owner(token, lambda assignment: token_hash(assignment.token))

    def log_owner(self, token: str) -> str:
        return self._owner(token, lambda assignment: assignment.log_token_hash)

    def transfer_token(self, owner: str) -> str | None:
        return next((assignment.token for assignment in self._assignments() if assignment.owner == owner), None)

    def is_offered(self, url: str) -> bool:
        """Whether the spec still offers this URL.

        A peer that has lost its assignment refuses the token for good, and the operator stops offering it.
        """
        assignments = self._assignments()
        peers = (peer for assignment in assignments for engine in assignment.engines for peer in engine.peers)
        orders = (assignment.comparison for assignment in assignments)
        sources = (each.sources for each in chain(assignments, orders) if each)
        return any(offer.url == url for offer in chain(peers, *sources))

    def _owner(self, token: str, expected_hash: Callable[[Assignment], str]) -> str:
        for assignment in self._assignments():
            if matches(token, expected_hash(assignment)):
                return assignment.owner
        raise UnknownTokenError

    def _assignments(self) -> list[Assignment]:
        """Returns the assignments with an owner. The others are for older agents, and anyone can derive their token."""
        spec = self._spec()
        return [assignment for assignment in spec.revisions if assignment.owner] if spec else []
