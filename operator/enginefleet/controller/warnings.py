"""Read the events of stuck pods: a failed mount or runtime hook shows nowhere else."""

from contextlib import suppress
from datetime import datetime, timedelta

from enginefleet.controller.snapshot import Role, Snapshot
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import EVENT

_PATIENCE = timedelta(seconds=15)
_READS_PER_PASS = 10


class WarningReader:
    """Asks pod by pod, since watching every event in the cluster would cost far more."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._read: dict[str, tuple[datetime, list[str]]] = {}

    def read(self, snapshot: Snapshot) -> dict[str, list[str]]:
        stuck = {
            pod.metadata.uid: pod.metadata.namespace
            for pod in snapshot.pods
            if pod.role in (Role.SERVER, Role.SOURCE)
            and pod.is_live
            and pod.node
            and not (pod.ready or pod.ip or pod.complaints)
            and snapshot.now - (pod.last_step or snapshot.now) > _PATIENCE
        }
        self._read = {uid: entry for uid, entry in self._read.items() if uid in stuck}
        due = [uid for uid in stuck if uid not in self._read or snapshot.now - self._read[uid][0] > _PATIENCE]
        for uid in due[:_READS_PER_PASS]:
            with suppress(ApiError):
                events = self._kube.list(EVENT, stuck[uid], field_selector=f"involvedObject.uid={uid},type=Warning")
                self._read[uid] = (
                    snapshot.now,
                    [f"{event['reason']}: {event['message']}" for event in events],
                )
        return {uid: lines for uid, (_, lines) in self._read.items()}
