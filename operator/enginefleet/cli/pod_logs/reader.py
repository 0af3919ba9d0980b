"""Reads the logs of a model's pods as one sequence of lines."""

import heapq
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus
from queue import Empty, Queue

from enginefleet.api.model import InferenceModel
from enginefleet.cli.pod_logs.containers import Container, PodFilter, containers_of, why_no_pods, why_not_started
from enginefleet.controller.manifests.common import pod_labels
from enginefleet.controller.views import Pod
from enginefleet.kube.client import ApiError, Kube
from enginefleet.kube.kinds import POD

_POLL_SECONDS = 2
_QUEUED_LINES = 1000


@dataclass(frozen=True)
class Line:
    container: Container
    time: datetime
    text: str


@dataclass(frozen=True)
class LogReader:
    kube: Kube
    model: InferenceModel
    wanted: PodFilter
    tail: int | None
    note: Callable[[str], None]
    """Is told why a pod's log is missing."""

    def containers(self) -> list[Container]:
        selector = ",".join(f"{key}={value}" for key, value in pod_labels(self.model, self.wanted.role).items())
        pods = list(self.kube.list(POD, self.model.namespace, label_selector=selector))
        if not (chosen := [raw for raw in pods if self.wanted.admits(Pod.parse(raw))]):
            self.note(why_no_pods(self.model, self.wanted, [*map(Pod.parse, pods)]))
        found = []
        for raw in chosen:
            found += (own := [*containers_of(raw)])
            if not own:
                self.note(why_not_started(raw))
        return found

    def so_far(self, containers: list[Container], read: set[Container]) -> Iterator[Line]:
        """Yields the lines in the order of their times, and adds to `read` each container whose log came whole."""

        def lines(container: Container) -> Iterator[Line]:
            with self._noting_errors(container):
                yield from self._lines(container, tail=self.tail)
                read.add(container)

        return heapq.merge(*map(lines, containers), key=lambda line: line.time)

    def follow(self) -> Iterator[Line]:
        """Yields lines for ever, also of containers that start later. A stream that breaks off is resumed."""
        queue: Queue[Line | ApiError] = Queue(_QUEUED_LINES)
        readers: dict[Container, threading.Thread] = {}
        last_times: dict[Container, datetime] = {}
        finished: set[Container] = set()

        def pump(container: Container, tail: int | None) -> None:
            try:
                with self._noting_errors(container):
                    after = last_times.get(container)
                    for line in self._lines(container, tail=None if after else tail, after=after, follow=True):
                        last_times[container] = line.time
                        queue.put(line)
                    if not container.is_running:
                        finished.add(container)
            except ApiError as error:
                queue.put(error)

        tails = dict.fromkeys(containers := self.containers(), self.tail)  # a later container is shown from its start
        while True:
            for container in containers:
                if not (container in readers and readers[container].is_alive()) and container not in finished:
                    readers[container] = threading.Thread(
                        target=pump, args=(container, tails.get(container)), daemon=True
                    )
                    readers[container].start()
            poll_at = time.monotonic() + _POLL_SECONDS
            while (left := poll_at - time.monotonic()) > 0:
                with suppress(Empty):
                    if isinstance(item := queue.get(timeout=left), ApiError):
                        raise item
                    yield item
            containers = self.containers()

    def _lines(
        self, container: Container, *, tail: int | None, after: datetime | None = None, follow: bool = False
    ) -> Iterator[Line]:
        query = {
            "container": container.name,
            "timestamps": "true",
            "previous": "true" if container.is_previous else None,
            "follow": "true" if follow and container.is_running else None,
            "tailLines": tail,
            "sinceTime": after and f"{after:%Y-%m-%dT%H:%M:%SZ}",
        }
        for raw in self.kube.log(self.model.namespace, container.pod_name, query):
            stamp, _, text = (whole := raw.decode(errors="replace").rstrip("\r\n")).partition(" ")
            try:
                at = datetime.fromisoformat(stamp).astimezone(UTC)
            except ValueError:  # the kubelet's own words, such as that the container's log is gone
                raise ApiError(None, whole) from None
            if not after or at > after:
                yield Line(container, at, text)

    @contextmanager
    def _noting_errors(self, container: Container) -> Iterator[None]:
        """Keeps one pod that has gone, or whose node is down, from hiding the others' logs."""
        try:
            yield
        except ApiError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            self.note(f"cannot read the log of pod {container.pod_name}: {error}")
