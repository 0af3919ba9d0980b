"""Where a model's requests should go, and the groups of pods that the router tells apart to send them there."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

from enginefleet.api.names import GROUP, fingerprint
from enginefleet.api.router import MOST_ROUTED_PODS

SEQUENCES_LABEL = f"{GROUP}/sequences"
"""On a Triton pod: `active` on the sequence pod, and on a former one the Unix time at which it stopped being that."""
SEQUENCE_POD = {SEQUENCES_LABEL: "active"}

_WEIGHT_OF_FASTEST = 128
_FEWEST_SLOTS = 16


@dataclass(frozen=True)
class Route:
    release: str
    """The value of its pods' release label."""
    speeds: Mapping[str, float | None]
    """By GPU class. None where there is no figure."""
    percent: int | None = None
    """The routes that have one are the canary, and together get that share. The others share the rest."""


@dataclass(frozen=True)
class Group:
    """The ready pods of one headless Service. A pod that is in several counts for the narrowest."""

    release: str
    """Empty for any."""
    gpu_class: str
    """Empty for any."""
    weight: int
    is_canary: bool = False

    @property
    def breadth(self) -> int:
        return (not self.release) + (not self.gpu_class)


@dataclass(frozen=True)
class Sequences:
    """What the router must know of a repository that has a stateful model."""

    idle_seconds: int
    """The longest that a pod keeps the state of a sequence which gets no request."""
    stateless: tuple[str, ...] = ()
    """The models whose requests cannot reach a stateful one."""


@dataclass(frozen=True)
class Routing:
    routes: tuple[Route, ...] = ()
    replicas: int = 1
    may_sleep: bool = False
    sequences: Sequences | None = None

    @property
    def id(self) -> str:
        """The same for two values that give the same configuration."""
        groups, sequences = [asdict(group) for group in self.groups], self.sequences and asdict(self.sequences)
        return fingerprint([groups, self.canary_percent, self.slots, self.may_sleep, sequences])

    @property
    def canary_percent(self) -> int | None:
        return next((route.percent for route in self.routes if route.percent is not None), None)

    @property
    def slots(self) -> int:
        """Pods that a group has room for. It grows in leaps, since each change restarts the routers."""
        slots = _FEWEST_SLOTS
        while slots < min(self.replicas, MOST_ROUTED_PODS):
            slots *= 4
        return slots

    @property
    def groups(self) -> list[Group]:
        return sorted(self._groups(), key=lambda group: (group.breadth, group.release, group.gpu_class))

    def _groups(self) -> Iterator[Group]:
        routes = [route for route in self.routes if route.percent != 0]
        speeds = [speed for route in routes for speed in route.speeds.values() if speed] or [1.0]

        def weight(speed: float | None) -> int:
            return max(1, round(_WEIGHT_OF_FASTEST * (speed or fmean(speeds)) / max(speeds)))

        yield Group("", "", weight(None))
        for route in routes:
            is_canary = route.percent is not None
            if self.canary_percent is not None:
                yield Group(route.release, "", weight(None), is_canary)
            yield from (Group(route.release, name, weight(speed), is_canary) for name, speed in route.speeds.items())

    def is_established(self, release: str | None) -> bool:
        """Whether its pods get requests, and are no canary."""
        return self.canary_percent is None or any(r.release == release and r.percent is None for r in self.routes)

    def release_selected_by(self, group: Group) -> str:
        """Beside a canary, the catch-all is narrowed, so that not even a router that knows of no canary finds it."""
        if group.release or self.canary_percent is None:
            return group.release
        return next((route.release for route in self.routes if route.percent is None), "none")
