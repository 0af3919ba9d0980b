"""A model's routing table, and the text form in which its routers read it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from urllib.parse import quote

from enginefleet.api.names import GROUP, fingerprint
from enginefleet.api.protocols import TRITON, ServingProtocol
from enginefleet.api.spec.router import DEFAULT_REQUEST_LIMIT

SEQUENCES_LABEL = f"{GROUP}/sequences"
"""A label of Triton pods: `active` on the sequence pod, and on a former one the Unix time at which it stopped."""
SEQUENCE_POD = {SEQUENCES_LABEL: "active"}

_WEIGHT_OF_FASTEST = 128


@dataclass(frozen=True)
class Route:
    """The settings for the pods of one release."""

    release: str
    """The value of its pods' release label."""
    speeds: Mapping[str, float | None]
    """The requests a second that a pod answers, by GPU class. None means that nothing was measured."""
    percent: int | None = None
    """The canary's share of requests, which all routes that have one get together. The others share the rest."""
    limits: Mapping[str, int] = field(default_factory=dict)
    """The concurrent requests that keep a pod busy, by GPU class. A router queues any more."""
    is_withdrawn: bool = False
    """Whether its pods get no request at all. With a share of 0, they still get those that name the release."""


@dataclass(frozen=True)
class Endpoint:
    """A ready Triton pod."""

    address: str
    release: str
    """The pod's release. Like `gpu_class`, it is empty if it is not known."""
    gpu_class: str = ""
    has_sequences: bool = False
    name: str = ""
    """The pod's name, for the access log."""


@dataclass(frozen=True)
class Sequences:
    """What the router must know of a repository that has a stateful model."""

    idle_seconds: int
    """The longest that a pod keeps the state of a sequence which gets no request."""
    stateless: tuple[str, ...] = ()
    """The models whose requests cannot reach a stateful one."""


@dataclass(frozen=True)
class LoadWatch:
    """What a router must remember of the load, for the autoscaler and for shared GPUs."""

    window_seconds: int
    span_seconds: int
    target_seconds: float
    work_seconds: float
    """How much work a pod is given at once. The rest waits in the router, where a new pod can take it."""
    is_for_first_token: bool

    def __str__(self) -> str:
        timed = "first_token" if self.is_for_first_token else "answer"
        return f"{self.window_seconds} {self.span_seconds} {self.target_seconds} {self.work_seconds} {timed}"


@dataclass(frozen=True)
class Routing:
    routes: tuple[Route, ...] = ()
    endpoints: tuple[Endpoint, ...] = ()
    may_sleep: bool = False
    sequences: Sequences | None = None
    load: LoadWatch | None = None
    # The next three cover every release that gets requests, and not the spec, which may name one that is held back.
    protocol: ServingProtocol = TRITON
    has_many_streams: bool = False
    has_several_models: bool = False

    @property
    def id(self) -> str:
        return fingerprint(self._lines)

    @property
    def text(self) -> str:
        """The file that `routes.lua` reads."""
        return "\n".join([f"id {self.id}", *self._lines])

    @property
    def canary_percent(self) -> int | None:
        return next((route.percent for route in self.routes if route.percent is not None), None)

    def is_established(self, release: str | None) -> bool:
        """Whether the release's pods get requests, and are not the canary."""
        return self.canary_percent is None or any(r.release == release and r.percent is None for r in self.routes)

    @property
    def established_release(self) -> str | None:
        """The only release that a Service may select while there is a canary. Otherwise None, which allows any."""
        if self.canary_percent is None:
            return None
        return next((route.release for route in self.routes if route.percent is None), "none")

    @property
    def _releases(self) -> list[str]:
        """The releases that a request may name. Pods of a superseded rollout have no route, and still serve."""
        serving = {each.release for each in self.endpoints if each.release and self.is_established(each.release)}
        return sorted(serving | {route.release for route in self.routes if not route.is_withdrawn})

    @property
    def _release_in_dns(self) -> str | None:
        """The release of a pod that only DNS knows, if it can be only one."""
        possible = [release for release in self._releases if self.is_established(release)]
        return possible[0] if len(possible) == 1 else None

    @cached_property
    def _lines(self) -> list[str]:
        lines = list(self._groups())
        lines.append(" ".join(["releases", *self._releases]))
        if release := self._release_in_dns:
            lines.append(f"release_in_dns {release}")
        if canaries := [route.release for route in self.routes if route.percent is not None and not route.is_withdrawn]:
            lines.append(f"canary {self.canary_percent} {' '.join(canaries)}")
        lines += sorted(f"pod {endpoint.address} {endpoint.name}" for endpoint in self.endpoints if endpoint.name)
        if self.load:
            lines.append(f"load {self.load}")
        if self.sequences:
            lines.append(f"sequence_idle_seconds {self.sequences.idle_seconds}")
            lines += [f"stateless {quote(name, safe='')}" for name in self.sequences.stateless]
            if len(stateful := [endpoint.address for endpoint in self.endpoints if endpoint.has_sequences]) == 1:
                lines.append(f"sequence_pod {stateful[0]}")
        return lines

    def _groups(self) -> Iterator[str]:
        """Yields a line for each release and class, and one with neither for the pods that a router finds in DNS."""
        routes = {route.release: route for route in self.routes if not route.is_withdrawn}
        speeds = [speed for route in routes.values() for speed in route.speeds.values() if speed] or [1.0]
        most = max(
            (limit for route in routes.values() for limit in route.limits.values()), default=DEFAULT_REQUEST_LIMIT
        )
        addresses: defaultdict[tuple[str, str], list[str]] = defaultdict(list, {("", ""): []})
        for endpoint in self.endpoints:
            addresses[endpoint.release, endpoint.gpu_class].append(endpoint.address)
        for (release, gpu_class), own in sorted(addresses.items()):
            route = routes.get(release, Route(release, {}))
            pool = "canary" if route.percent else "main" if self.is_established(release) or not own else "none"
            weight = max(1, round(_WEIGHT_OF_FASTEST * (route.speeds.get(gpu_class) or fmean(speeds)) / max(speeds)))
            words = [release or "-", gpu_class or "-", pool, weight, route.limits.get(gpu_class, most), *sorted(own)]
            yield f"group {' '.join(map(str, words))}"
