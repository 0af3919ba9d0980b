"""Small models that share GPUs, through time-slicing and through DRA."""

import pytest

from e2e.clients.load import steady_load
from e2e.cluster.shell import wait_until
from e2e.harness.changes import harmless_env
from e2e.harness.fleet import is_ready, is_serving
from e2e.harness.neighbours import MECHANISMS, SHARING, share_gpus, twelve_on_two_gpus
from e2e.models import tiny
from e2e.simulation import gpus
from e2e.simulation.gpus import Fixture
from enginefleet.kube import kinds

ONE_ROUTER = {"replicas": 1}
MOST_OF_AN_L4 = {"memoryMiB": 15000}


@pytest.mark.usefixtures("reinstall")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_models_fill_one_gpu_and_one_rolls_out_beside_its_predecessor(lab, mechanism):
    share_gpus(lab, mechanism, one=[gpus.l4()], two=[gpus.l4()])
    for name, factor in (("double", 2), ("triple", 3)):
        lab.serve(name, tiny.times(factor), sharing=SHARING, router=ONE_ROUTER, placement={"spareNodes": 0})
    for name in ("double", "triple"):
        lab.wait(name, lambda status: is_ready(status) and not status.history.roll)
    assert lab.infer("triple", tiny.X).tolist() == [[3, 6, 9, 12]]
    (node,) = {pod["spec"]["nodeName"] for name in ("double", "triple") for pod in lab.pods(name)}

    before = lab.pod_names("double")
    with steady_load(lab, "double") as tallies:
        lab.edit("double", env=harmless_env())
        lab.wait("double", lambda status: is_ready(status) and not before & lab.pod_names("double"))
    assert [tally.failures for tally in tallies.values()] == [[]] * 3
    assert [pod["spec"]["nodeName"] for pod in lab.pods("double")] == [node]
    assert "double, triple" in lab.cli("status", "double")
    wait_until("the node's summary", lambda: "2 models" in lab.kubectl("get", "gpunodes", node))


@pytest.mark.long
@pytest.mark.usefixtures("reinstall")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_twelve_models_of_three_tenants_lose_no_request_to_each_other(lab, mechanism):
    tallies = twelve_on_two_gpus(lab, mechanism)
    for name, clients in tallies.items():
        factor = int(name.removeprefix("m")) + 1
        for tally in clients.values():
            assert tally.failures == [], name
            assert tally.factors.keys() == ({1, 100} if name == "m0" else {factor})


@pytest.mark.long
@pytest.mark.usefixtures("reinstall")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_a_model_that_wakes_takes_the_memory_of_an_idle_one(lab, mechanism):
    share_gpus(lab, mechanism, one=[gpus.l4()])
    lab.serve("waking", tiny.times(2), sharing=MOST_OF_AN_L4, router=ONE_ROUTER, sleepAfterSeconds=5)
    lab.wait("waking", lambda status: status.state == "Sleeping" and not status.replicas)
    lab.serve("idle", tiny.times(3), sharing=MOST_OF_AN_L4, router=ONE_ROUTER, sleepAfterSeconds=3600)
    lab.wait("idle", lambda status: is_ready(status) and not status.history.roll)

    assert lab.infer("waking", tiny.X).tolist() == [[2, 4, 6, 8]]
    assert lab.model("idle").status.history.sleep.made_room_for == "waking"
    assert lab.infer("idle", tiny.X).tolist() == [[3, 6, 9, 12]]


@pytest.mark.long
def test_without_the_field_pods_that_start_together_leave_each_other_their_memory(lab):
    """Each GPU has room for two of the six pods, and for a third's start, which would take what the others need."""
    lab.hardware(one=Fixture(tuple(gpus.l4().but(memory_mib=2000) for _ in range(2)), replicas=8))
    lab.serve("model", tiny.times(2), replicas=0, router=ONE_ROUTER)
    lab.wait("model", lambda status: status.engines == "1/1")
    lab.edit("model", replicas=6)

    status = lab.wait("model", lambda status: status.available_replicas == 4 and status.last_failure_info, 180)
    assert status.last_failure_info.message.startswith("no shared GPU has room")
    admitted = lab.kube.get(kinds.GPU_NODE, "", "one")["spec"]["admitted"]
    assert {entry["name"] for entry in admitted} == {p["metadata"]["name"] for p in lab.pods("model") if is_serving(p)}
    assert [gpu.reserved_mib <= gpu.memory_mib for gpu in status.shared_gpus] == [True, True]


@pytest.mark.long
@pytest.mark.usefixtures("reinstall")
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_busy_models_move_apart(lab, mechanism):
    slow = [gpus.l4().but(pass_milliseconds=60) for _ in range(2)]
    share_gpus(lab, mechanism, **({"one": slow} if mechanism == "dra" else {"one": slow[:1], "two": slow[1:]}))
    names = ("double", "triple")

    def gpus_used():
        return {gpu.uuid for name in names for gpu in lab.model(name).status.shared_gpus or []}

    for name in names:
        lab.serve(name, tiny.times(2), sharing=SHARING, router=ONE_ROUTER)
        lab.wait(name, lambda status: is_ready(status) and not status.history.roll)
    assert len(gpus_used()) == 1
    with steady_load(lab, "double") as first, steady_load(lab, "triple") as second:
        wait_until("a move", lambda: len(gpus_used()) == 2 and all(len(lab.pods(name)) == 1 for name in names), 240)
    assert [tally.failures for tally in (*first.values(), *second.values())] == [[]] * 6
    assert len({lab.model(name).status.shared_gpus[0].uuid for name in names}) == 2
