"""Leader election through a Lease, so that one operator replica acts at a time. kopf has none of its own."""

import logging
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime

from enginefleet.api.schema import Json
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import LEASE

logger = logging.getLogger(__name__)

LEASE_NAME = "enginefleet-operator"
_LEASE_SECONDS = 15
_ACTING_SECONDS = 9  # the rest of the lease is for writes in flight to arrive
_RENEW_SECONDS = 1


class Election:
    """Takes and renews the Lease on a thread of its own."""

    def __init__(self, kube: Kube, namespace: str, identity: str) -> None:
        self._kube, self._namespace, self._identity = kube, namespace, identity
        self._acting_until = 0.0
        self._seen_version, self._seen_at = "", 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._campaign, daemon=True)

    def is_leader(self) -> bool:
        """Whether this replica may act. Leadership expires, so a frozen replica stops before another starts."""
        return time.monotonic() < self._acting_until

    def start(self) -> None:
        self._thread.start()

    def resign(self) -> None:
        """Releases the Lease, so that the standby need not wait for it to expire. Call it after the last write."""
        self._stopping.set()
        self._thread.join(_RENEW_SECONDS)
        self._acting_until = 0
        with suppress(ApiError):
            lease = self._kube.get(LEASE, self._namespace, LEASE_NAME)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                self._update(lease, {"holderIdentity": ""})

    def _campaign(self) -> None:
        while not self._stopping.is_set():
            started = time.monotonic()
            try:
                if self._acquire_or_renew():
                    self._acting_until = started + _ACTING_SECONDS
            except Exception as error:  # nothing may end this thread, or the replica would never lead again
                logger.warning("cannot renew or take the lease: %r", error)
            self._stopping.wait(_RENEW_SECONDS)

    def _acquire_or_renew(self) -> bool:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        ours = {"holderIdentity": self._identity, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}
        lease = self._kube.get(LEASE, self._namespace, LEASE_NAME)
        if lease is None:
            self._kube.create(LEASE, LEASE.manifest({"namespace": self._namespace, "name": LEASE_NAME}, spec=ours))
            return True
        # Expiry is measured on our own clock, from when we saw the last change, so clock skew cannot matter.
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = lease["metadata"]["resourceVersion"], time.monotonic()
        is_taken = lease["spec"].get("holderIdentity") not in (None, "", self._identity)
        if is_taken and time.monotonic() - self._seen_at < _LEASE_SECONDS:
            return False
        self._update(lease, ours)
        return True

    def _update(self, lease: Json, spec: Json) -> None:
        unchanged = {"resourceVersion": lease["metadata"]["resourceVersion"]}
        self._kube.merge(LEASE, self._namespace, LEASE_NAME, {"metadata": unchanged, "spec": spec})
