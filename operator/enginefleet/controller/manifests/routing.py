"""Where a model's requests should go, and the groups of pods that the router tells apart to send them there."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from statistics import fmean

from enginefleet.api.names import fingerprint
from enginefleet.api.router import MOST_ROUTED_PODS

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
class Routing:
    routes: tuple[Route, ...] = ()
    replicas: int = 1
    may_sleep: bool = False

    @property
    def id(self) -> str:
        """The same for two values that give the same configuration."""
        return fingerprint([[asdict(group) for group in self.groups], self.canary_percent, self.slots, self.may_sleep])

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

    def release_selected_by(self, group: Group) -> str:
        """Beside a canary, the catch-all is narrowed, so that not even a router that knows of no canary finds it."""
        if group.release or self.canary_percent is None:
            return group.release
        return next((route.release for route in self.routes if route.percent is None), "none")
