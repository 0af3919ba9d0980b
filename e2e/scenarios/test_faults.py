"""Faults in a seeded order, under load. After each, the promises must hold and the fleet must converge."""

import json
import os
import random

import pytest

from e2e.clients.load import steady_load
from e2e.cluster.shell import wait_until
from e2e.disruptions.faults import FAULTS
from e2e.harness.lab import NODES
from e2e.models import tiny
from e2e.simulation import gpus, plan
from e2e.simulation.bases import TENSORRT_VERSION

pytestmark = pytest.mark.long
CHANCE = random.Random(os.environ.get("FAULT_SEED", "1"))


@pytest.fixture(scope="module")
def fleet(shared_lab):
    """Each fault meets what the earlier ones left."""
    shared_lab.new_namespace()
    shared_lab.hardware(**{node: [gpus.l4()] for node in NODES})
    shared_lab.serve("steady", tiny.times(2), replicas=2)
    shared_lab.serve("churn", tiny.times(3), replicas=0, placement={"everywhere": True})
    converge(shared_lab)
    shared_lab.infer("steady", tiny.X)
    yield shared_lab
    shared_lab.clear()


@pytest.mark.parametrize("fault", CHANCE.sample(FAULTS, len(FAULTS)), ids=str)
def test_the_promises_hold_under_faults(fleet, fault):
    with steady_load(fleet, "steady") as tallies:
        fault.inflict(fleet, CHANCE)
        converge(fleet)
    for protocol, tally in tallies.items():
        assert fault.may_drop_requests or (tally.factors and not tally.failures), protocol
        assert set(tally.factors) <= {2}
    assert fleet.infer("steady", tiny.X).tolist() == [[2, 4, 6, 8]]


def converge(lab):
    """Every status on the way is checked for a reason and a remedy by `lab.wait`."""

    def is_whole(status):
        ready = f"ready.enginefleet.dev/{status.serving_revision}"
        everywhere = all(ready in lab.labels(node) and holds(lab, node, status.serving_revision) for node in NODES)
        return status.state == "Ready" and status.replicas == status.available_replicas and everywhere

    for name in ("churn", "steady"):
        lab.wait(name, is_whole, timeout=180)
    wait_until("exactly the two replicas", lambda: len(lab.pods("steady")) == 2)
    lab.wait("steady", is_whole)


def holds(lab, node, revision):
    """Whatever is published must be whole, for this node's GPU and TensorRT, and verified on that GPU."""
    (gpu,) = lab.cluster.fixture(node).gpus
    for path in lab.cache(node, "revisions", revision).glob("engines/*/manifest.json"):
        try:
            manifest = json.loads(path.read_text())
            built = plan.read(path.parent / next(iter(manifest["checksums"])))
        except FileNotFoundError:  # the fault itself, or its repair
            return False
        assert built.compiled_sm == gpu.sm
        assert built.header.version == TENSORRT_VERSION
        assert manifest["verifiedGpus"] == [gpu.uuid]
        return True
    return False
