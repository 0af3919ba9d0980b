"""The phases of a model's rollout and of its sleep, and the transitions between them.

A phase is not stored. It is derived from `status.history`, here and nowhere else, so a status that an earlier release
of enginefleet wrote has one too. The two kinds are independent: a sleeping model can roll out, and a canary can sleep.

The tables list every change that one plan may make to the stored phase. `controller/decide/rollout/transitions.py`
makes those of the rollout, and `sleep.py` beside it those of sleep.
"""

from enum import StrEnum

from enginefleet.api.model_status import History


class Phase(StrEnum):
    """What a model's releases are doing. The deployed release is the newest one that has been given pods."""

    NOT_DEPLOYED = "NotDeployed"
    """No release has been given pods yet."""
    STARTING = "Starting"
    """The deployed release is not good yet, and no other release has to serve meanwhile."""
    REPLACING = "Replacing"
    """The deployed release's pods replace older ones, each after it has stayed ready."""
    CANARY = "Canary"
    """The deployed release gets a share of the requests, beside all pods of the last good release."""
    ROLLING_BACK = "RollingBack"
    """The last good release is deployed again, in place of one that failed or that the spec no longer names."""
    STABLE = "Stable"
    """The deployed release is good, and only scales and replaces lost pods."""

    @property
    def is_rolling_out(self) -> bool:
        """Whether the deployed release has yet to become good."""
        return self not in (Phase.NOT_DEPLOYED, Phase.STABLE)


class SleepPhase(StrEnum):
    """Whether a model with `sleepAfterSeconds` holds its GPUs."""

    AWAKE = "Awake"
    """The model asks for all its pods."""
    ASLEEP = "Asleep"
    """The model was idle and asks for no pods. Its routers hold the next request."""
    WAKING = "Waking"
    """The model asks for its pods again, and they are not all back."""


def phase_of(history: History) -> Phase:
    if not history.deployed:
        return Phase.NOT_DEPLOYED
    if not history.roll:
        return Phase.STABLE
    if history.canary_percent is not None:
        return Phase.CANARY
    if history.failed_rollout or history.deployed == history.last_good:
        return Phase.ROLLING_BACK
    return Phase.STARTING if history.roll.alone else Phase.REPLACING


def needs_old_pods(history: History) -> bool:
    """Whether another release's pods must serve until the deployed one is good.

    They must in `Replacing` and `Canary`, and in `RollingBack` if the abandoned release had pods that served.
    """
    return history.roll is not None and not history.roll.alone


def sleep_phase_of(history: History) -> SleepPhase:
    if not history.sleep:
        return SleepPhase.AWAKE
    return SleepPhase.WAKING if history.sleep.woken_at else SleepPhase.ASLEEP


def is_asleep(history: History) -> bool:
    return sleep_phase_of(history) is SleepPhase.ASLEEP


TRANSITIONS: dict[tuple[Phase, Phase], str] = {
    (Phase.NOT_DEPLOYED, Phase.STARTING): "the first release is built",
    (Phase.NOT_DEPLOYED, Phase.REPLACING): "built, and pods without a history serve",
    (Phase.STARTING, Phase.STABLE): "its pods stayed ready",
    (Phase.STARTING, Phase.REPLACING): "a change is built",
    (Phase.STARTING, Phase.CANARY): "a canary is built",
    (Phase.STARTING, Phase.ROLLING_BACK): "failed or reverted",
    (Phase.STABLE, Phase.REPLACING): "a change is built",
    (Phase.STABLE, Phase.CANARY): "a canary is built",
    (Phase.STABLE, Phase.STARTING): "changed with no old Deployment left",
    (Phase.REPLACING, Phase.STABLE): "all pods are replaced",
    (Phase.REPLACING, Phase.ROLLING_BACK): "failed or reverted",
    (Phase.REPLACING, Phase.CANARY): "a canary is built before any pod is replaced",
    (Phase.REPLACING, Phase.STARTING): "scaled to zero",
    (Phase.CANARY, Phase.REPLACING): "promoted",
    (Phase.CANARY, Phase.ROLLING_BACK): "failed or reverted",
    (Phase.CANARY, Phase.STABLE): "promoted with no old pod left",
    (Phase.CANARY, Phase.STARTING): "promoted at zero replicas",
    (Phase.ROLLING_BACK, Phase.STABLE): "all pods are restored",
    (Phase.ROLLING_BACK, Phase.REPLACING): "a change is built, or a retry",
    (Phase.ROLLING_BACK, Phase.CANARY): "a canary is built",
    (Phase.ROLLING_BACK, Phase.STARTING): "changed with no old Deployment left",
}
"""Each allowed change of phase, with its usual cause. A model never returns to `NotDeployed`, becomes `Stable` only
through a rollout, and is not rolled back once it is `Stable`."""

SLEEP_TRANSITIONS: dict[tuple[SleepPhase, SleepPhase], str] = {
    (SleepPhase.AWAKE, SleepPhase.ASLEEP): "idle for sleepAfterSeconds",
    (SleepPhase.ASLEEP, SleepPhase.WAKING): "a request came, or the routers cannot be read",
    (SleepPhase.ASLEEP, SleepPhase.AWAKE): "sleep is turned off, or scaled to zero",
    (SleepPhase.WAKING, SleepPhase.AWAKE): "its pods are back",
}
"""Each allowed change of sleep phase, with its usual cause."""
