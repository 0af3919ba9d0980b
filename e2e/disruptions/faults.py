"""Faults to inflict on a lab in which the model `steady` serves and the model `churn` is rebuilt at will."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import psutil

from e2e.cluster.base import NodeSpec
from e2e.cluster.process import Daemon
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import SYSTEM
from e2e.harness.lab import CACHE, NODES, Lab
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.kube import kinds

_BATCH_SIZES = count(9)
_OUTAGE_SECONDS = 60
_MNT_DETACH = 2


@dataclass(frozen=True)
class Fault:
    inflict: Callable[[Lab, random.Random], None]
    may_drop_requests: bool = False
    """True where a serving pod, or the Service itself, is taken away without notice."""

    def __str__(self) -> str:
        return self.inflict.__name__


def _rebuild(lab: Lab) -> str:
    """Returns the node that compiles."""
    lab.edit("churn", build={"maxBatchSize": next(_BATCH_SIZES)})
    revision = lab.wait("churn", lambda status: status.target_revision).target_revision
    found = []

    def has_begun() -> bool:
        found[:] = [node for node in NODES for e in lab.engines(node, revision) if e.state != "Waiting"]
        return bool(found)

    wait_until("the build", has_begun)
    return found[0]


def _agent(lab: Lab, node: str) -> psutil.Process:
    wait_until("the agent", lambda: len(lab.processes(node, "enginefleet", "agent")) == 1)
    return lab.processes(node, "enginefleet", "agent")[0]


def kill_the_operator_and_a_build(lab: Lab, chance: random.Random) -> None:
    lease = lab.kube.get(kinds.LEASE, SYSTEM, "enginefleet-operator")["spec"]["holderIdentity"]
    (leader,) = (pod for pod in lab.system_pods("operator") if lease.startswith(pod["metadata"]["name"]))
    node, child = _rebuild(lab), chance.choice(["enginefleet.engine.onnx.build", "enginefleet.engine.onnx.verify"])
    for process in lab.processes(leader["spec"]["nodeName"], "enginefleet", "operator"):
        if process.environ()["HOSTNAME"] == leader["metadata"]["name"]:
            process.kill()
    _catch(lambda: lab.processes(node, child))[0].kill()


def kill_an_agent_between_a_write_and_its_rename(lab: Lab, chance: random.Random) -> None:
    staged = chance.choice(["*/manifest.json", "*/entry.json"])
    node = _rebuild(lab)
    agent, scratch = _agent(lab, node), lab.cache(node, "scratch")
    _catch(lambda: next(scratch.glob(staged), None) or next(scratch.glob("*/manifest.json"), None))
    agent.kill()


def kill_a_peer_that_others_copy_from(lab: Lab, chance: random.Random) -> None:
    node = _rebuild(lab)
    agent, revision = _agent(lab, node), lab.model("churn").status.target_revision
    _catch(lambda: lab.engines(node, revision)[0].state == "Ready")
    agent.suspend()  # so that the copies hang on it, and are then cut
    time.sleep(chance.uniform(1, 3))
    agent.kill()


def fill_a_disk(lab: Lab, chance: random.Random) -> None:
    node = chance.choice(NODES)
    _system_call(lab, node, "mount", b"tmpfs", CACHE.encode(), b"tmpfs", 0, b"size=4k")
    lab.wait("churn", lambda status: status.last_failure_info and status.last_failure_info.reason == "DiskFull")
    _system_call(lab, node, "umount2", CACHE.encode(), _MNT_DETACH)


def _system_call(lab: Lab, node: str, name: str, *arguments: bytes | int) -> None:
    """In the agent's container, which has no `mount` program."""
    lab.in_agent(node, "python3", "-c", f"import ctypes; assert ctypes.CDLL(None).{name}(*{arguments!r}) == 0")


def delete_a_plan_and_wipe_a_cache(lab: Lab, chance: random.Random) -> None:
    first, second = chance.sample(NODES, 2)
    next(lab.cache(first, "revisions").glob("steady-*/**/model.plan")).unlink()
    lab.cluster.node_exec(second, "rm", "-rf", CACHE)


def drain_a_node(lab: Lab, chance: random.Random) -> None:
    node = chance.choice(lab.pods("steady"))["spec"]["nodeName"]
    lab.kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--force")
    lab.kubectl("uncordon", node)


def reboot_a_node(lab: Lab, chance: random.Random) -> None:
    node = chance.choice(NODES[1:])  # the client reaches the Service through the first
    restarts = lab.system_pods("agent", node)[0]["status"]["containerStatuses"][0]["restartCount"]
    lab.cluster.reboot_node(node)

    def is_back() -> bool:
        agents = [pod["status"]["containerStatuses"][0] for pod in lab.system_pods("agent", node)]
        return any(agent["ready"] and agent["restartCount"] != restarts for agent in agents)

    wait_until("the agent to come back", is_back)


def replace_a_node_with_another_gpu(lab: Lab, chance: random.Random) -> None:
    node = chance.choice(NODES[1:])
    lab.cluster.remove_node(node)
    lab.cluster.add_node(NodeSpec(node, [gpus.a100()]))
    wait_until("the new card's label", lambda: lab.labels(node).get("enginefleet.dev/sm") == "80")


def take_the_api_server_away(lab: Lab, chance: random.Random) -> None:
    _rebuild(lab)
    server = psutil.Process(Daemon(lab.cluster.directory, "kube-apiserver").require())
    server.suspend()
    try:
        time.sleep(_OUTAGE_SECONDS)
    finally:
        server.resume()


def expire_the_watches_around_a_deletion(lab: Lab, chance: random.Random) -> None:
    """A restarted API server has no history, so a watch that resumes is told that it is too old."""
    operators = [process for node in NODES for process in lab.processes(node, "enginefleet", "operator")]
    server = Daemon(lab.cluster.directory, "kube-apiserver")
    command = psutil.Process(server.require()).cmdline()
    for operator in operators:
        operator.suspend()
    try:
        server.kill()
        server.start(*lab.cluster.prefix, *command)
        wait_until("the API server", lambda: lab.kubectl("get", "--raw=/readyz"))
        lab.kubectl("delete", "pdb/steady")
    finally:
        for operator in operators:
            operator.resume()
    wait_until("the budget", lambda: lab.kubectl("get", "pdb/steady"), 180)
    assert [operator.is_running() for operator in operators] == [True, True]


def recreate_a_model_and_edit_owned_objects(lab: Lab, chance: random.Random) -> None:
    lab.kubectl("delete", "imodel/churn")
    lab.serve("churn", tiny.times(chance.randint(3, 9)), replicas=0, placement={"everywhere": True})
    lab.kubectl("delete", "pdb/steady")
    lab.kubectl("patch", *lab.deployments("steady"), "--patch", '{"spec": {"replicas": 7}}')
    lab.kubectl("label", "nodes", "--all", "enginefleet.dev/sm=1", "--overwrite")
    lab.kubectl("delete", "gpunode", chance.choice(NODES))
    wait_until("the budget", lambda: lab.kubectl("get", "pdb/steady"))


def _catch(look: Callable[[], object]) -> object:
    """Like `wait_until`, for a moment that is over in milliseconds."""
    deadline = time.monotonic() + 60
    while not (seen := look()):
        assert time.monotonic() < deadline, "the moment never came"
        time.sleep(0.0005)
    return seen


FAULTS = [
    Fault(kill_the_operator_and_a_build),
    Fault(kill_an_agent_between_a_write_and_its_rename),
    Fault(kill_a_peer_that_others_copy_from),
    Fault(fill_a_disk),
    Fault(delete_a_plan_and_wipe_a_cache),
    Fault(drain_a_node),
    Fault(take_the_api_server_away),
    Fault(expire_the_watches_around_a_deletion),
    Fault(recreate_a_model_and_edit_owned_objects),
    Fault(reboot_a_node, may_drop_requests=True),
    Fault(replace_a_node_with_another_gpu, may_drop_requests=True),
]
