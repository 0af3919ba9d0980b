"""Whose files and logs a token opens. The GpuNode's spec says so at each request, so a rotation acts at once."""

from collections.abc import Callable
from itertools import chain

from enginefleet.api.gpunode import Assignment, GpuNodeSpec
from enginefleet.api.tokens import matches, token_hash
from enginefleet.transfer.server import UnknownTokenError


class AssignedTokens:
    def __init__(self, spec: Callable[[], GpuNodeSpec | None] = lambda: None) -> None:
        self._spec = spec

    def file_owner(self, token: str) -> str:
        return self._owner(token, lambda job: token_hash(job.token))

    def log_owner(self, token: str) -> str:
        return self._owner(token, lambda job: job.log_token_hash)

    def transfer_token(self, owner: str) -> str | None:
        return next((job.token for job in self._assignments() if job.owner == owner), None)

    def is_offered(self, url: str) -> bool:
        """A peer that has lost its assignment refuses the token for good, and the operator stops offering it."""
        jobs = self._assignments()
        peers = (peer for job in jobs for order in job.engines for peer in order.peers)
        return any(offer.url == url for offer in chain(peers, *(job.sources for job in jobs)))

    def _owner(self, token: str, expected_hash: Callable[[Assignment], str]) -> str:
        for job in self._assignments():
            if matches(token, expected_hash(job)):
                return job.owner
        raise UnknownTokenError

    def _assignments(self) -> list[Assignment]:
        """One with no owner was written for an earlier release's agent, and anyone can derive its token."""
        spec = self._spec()
        return [job for job in spec.revisions if job.owner] if spec else []
