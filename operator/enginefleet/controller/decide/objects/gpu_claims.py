"""Works out how much of a GPU's memory a release's pods claim with DRA."""

import math

from enginefleet.controller.decide.placement.eligibility import NodeEngine
from enginefleet.controller.decide.placement.state import Placement
from enginefleet.controller.settings import Settings

_SLACK_MIB = 64  # in case the DRA driver rounds a GPU's size otherwise; no process fits in it


def claimed_mib(placement: Placement, settings: Settings) -> dict[str, int]:
    """Returns the amount for each product that has an engine, the preferred classes first.

    A pod that does not share claims the memory too, since a driver may be set to give an unspecified claim none of it.
    """
    preferred = placement.release.preferred_classes
    classes = sorted(placement.ready_classes, key=lambda name: ([*preferred, name].index(name), name))
    choose = max if placement.release.sharing else min
    return {
        engines[0].gpus[0].product: choose(_claim_on(e, placement, settings) for e in engines if e.is_ready)
        for engines in (placement.classes[name] for name in classes)
    }


def _claim_on(engine: NodeEngine, placement: Placement, settings: Settings) -> int:
    gpu, node = engine.gpus[0], placement.nodes[engine.node]
    if placement.release.sharing:
        # The scheduler hands out the driver's own memory too, so each share carries its part of that.
        mib = node.need.mib_on(gpu, node.gpu_node)
        return math.ceil(mib * gpu.memory_mib / gpu.usable_mib) if gpu.usable_mib else mib
    mib = max(gpu.memory_mib - _SLACK_MIB, 0)
    # Kubernetes 1.34 measures an amount against the node's first GPU, so a smaller one would block the claim.
    has_smaller_gpu = any(other.memory_mib < mib for other in node.agent.gpus)
    return 0 if gpu.unified_memory or (has_smaller_gpu and settings.serving.sharing.mechanism != "dra") else mib
