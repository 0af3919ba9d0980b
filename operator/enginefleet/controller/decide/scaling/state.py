"""The result of a scaling step, which the rollout, the placeholders and the status read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from enginefleet.api.capacity import ScalingRecord
from enginefleet.api.problem import Problem
from enginefleet.controller.decide.scaling.curve import Curve
from enginefleet.controller.decide.scaling.policy import Mix, Supplies
from enginefleet.controller.decide.scaling.supply import Gpus
from enginefleet.controller.views.router import RouterLoad


@dataclass(frozen=True)
class Scaling:
    """The pods that a model should have, and the figures behind that. It is empty where the scheduler alone chooses."""

    record: ScalingRecord | None = None
    gpus: Gpus | None = None
    """The GPUs of the release that the mix is for."""
    supplies: Supplies = field(default_factory=dict)
    curves: Mapping[str, Curve] = field(default_factory=dict)
    """The corrected curve of each class. It is empty without autoscaling, like the next."""
    capacities: Mapping[str, float] = field(default_factory=dict)
    load: RouterLoad | None = None
    problem: Problem | None = None
    """Why the latency target cannot be met."""
    wanted_instance_types: Sequence[str] = ()
    """The instance types of which one more node would make the mix cheaper."""

    @property
    def mix(self) -> Mix:
        return mix_of(self.record)

    @property
    def too_slow(self) -> list[str]:
        """The classes that no new pod may run on."""
        return sorted(name for name, capacity in self.capacities.items() if not capacity)


def mix_of(record: ScalingRecord | None) -> Mix:
    return Counter({entry.group: entry.pods for entry in record.mix} if record else {})
