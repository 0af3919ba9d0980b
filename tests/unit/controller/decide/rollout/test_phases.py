"""The declared transitions, the ones that the operator makes, and the ones that the manual draws are the same.

The toy cluster fails any test in which an undeclared transition is made. The scenarios here make each declared one.
"""

import re
from itertools import pairwise

import pytest

from e2e.cluster.shell import REPOSITORY
from enginefleet.api.names import RETRY_ANNOTATION
from enginefleet.api.phases import SLEEP_TRANSITIONS, TRANSITIONS, Phase, SleepPhase
from enginefleet.kube import kinds
from tests.unit.controller.toy.cluster import NAMESPACE, Cluster, fate
from tests.unit.controller.world import alike

DECLARED = {**TRANSITIONS, **SLEEP_TRANSITIONS}
ROLLOUT = {"progressDeadlineSeconds": 20, "minReadySeconds": 10}
NOT_DEPLOYED, STARTING, REPLACING, CANARY, ROLLING_BACK, STABLE = Phase
AWAKE, ASLEEP, WAKING = SleepPhase


def edit(**spec):
    return lambda cluster: cluster.edit(**spec)


def wait(cluster):
    """Leaves the transition to the operator."""


def wait_until_serving_and(then):
    return lambda cluster: (cluster.until(cluster.serving), then(cluster))


def promote_without_old_pods(cluster):
    cluster.run(20)
    for pod in cluster.pods():
        if "FATE" not in str(pod):
            cluster.api.remove(kinds.POD, pod)
    cluster.edit(canaryTrafficPercent=100)


def without_pods(then):
    """Deletes the Triton pods and their Deployments just as the model is edited."""

    def act(cluster):
        for deployment in cluster.deployments():
            cluster.api.remove(kinds.DEPLOYMENT, deployment)
        for pod in cluster.pods():
            cluster.api.remove(kinds.POD, pod)
        then(cluster)

    return act


GOOD, BAD = edit(**fate("fine")), edit(**fate("crash"))
AS_CANARY = edit(canaryTrafficPercent=50, **fate("fine", 3))
SERVES = [(wait, STARTING), (wait, STABLE)]
FAILS = [*SERVES, (BAD, REPLACING), (wait, ROLLING_BACK)]
SLEEPS = [(edit(sleepAfterSeconds=60), ASLEEP)]

# Each step is what happens to a new model, and the phase that it enters next.
SCENARIOS = {
    "a change": [*SERVES, (GOOD, REPLACING), (wait, STABLE)],
    "a change before the first release is good": [(wait, STARTING), (wait_until_serving_and(GOOD), REPLACING)],
    "a canary before the first release is good": [(wait, STARTING), (wait_until_serving_and(AS_CANARY), CANARY)],
    "a change with no Deployment left": [*SERVES, (without_pods(GOOD), STARTING)],
    "a rollback": [*FAILS, (wait, STABLE)],
    "a retry during a rollback": [*FAILS, (edit(annotations={RETRY_ANNOTATION: "1"}), REPLACING)],
    "a canary during a rollback": [*FAILS, (AS_CANARY, CANARY)],
    "a change during a rollback, with no Deployment left": [*FAILS, (without_pods(GOOD), STARTING)],
    "a bad change at zero replicas": [
        *SERVES,
        (BAD, REPLACING),
        (edit(replicas=0), STARTING),
        (edit(replicas=1), ROLLING_BACK),
    ],
    "a canary in place of a change": [*SERVES, (BAD, REPLACING), (AS_CANARY, CANARY)],
    "a promotion": [*SERVES, (AS_CANARY, CANARY), (edit(canaryTrafficPercent=100), REPLACING)],
    "a promotion at zero replicas": [
        *SERVES,
        (AS_CANARY, CANARY),
        (edit(canaryTrafficPercent=100, replicas=0), STARTING),
    ],
    "a promotion with no old pod": [*SERVES, (AS_CANARY, CANARY), (promote_without_old_pods, STABLE)],
    "a failed canary": [*SERVES, (edit(canaryTrafficPercent=50, **fate("crash")), CANARY), (wait, ROLLING_BACK)],
    "a request wakes the model": [*SERVES, *SLEEPS, (Cluster.request, WAKING), (wait, AWAKE)],
    "sleep is turned off": [*SERVES, *SLEEPS, (edit(sleepAfterSeconds=None), AWAKE)],
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_goes_through_its_phases(name):
    cluster = Cluster(alike(2))  # with no GPU to spare, a rollback lasts until a pod has started
    cluster.edit(replicas=2, rollout=ROLLOUT)
    made = cluster.phases.transitions
    for count, (act, expected) in enumerate(SCENARIOS[name]):
        if len(made) == count:
            act(cluster)
        cluster.until(lambda count=count: len(made) > count, 200)
        assert made[count][1] is expected, made


def test_a_model_that_lost_its_history_replaces_the_pods_that_serve():
    cluster = Cluster(alike(2)).serve(rollout=ROLLOUT)
    cluster.api.merge(kinds.INFERENCE_MODEL, NAMESPACE, "m", {"status": {"history": None}})
    GOOD(cluster)
    cluster.until(lambda: cluster.status().history.deployed)
    assert (NOT_DEPLOYED, REPLACING) in cluster.phases.transitions


def test_the_scenarios_make_every_declared_transition():
    made = {(NOT_DEPLOYED, REPLACING)}  # by the test above
    for steps in SCENARIOS.values():
        for first in (NOT_DEPLOYED, AWAKE):
            made.update(pairwise([first, *(phase for _, phase in steps if isinstance(phase, type(first)))]))
    assert made == DECLARED.keys()


def test_the_toy_cluster_refuses_an_undeclared_transition(monkeypatch):
    monkeypatch.delitem(TRANSITIONS, (STARTING, STABLE))
    with pytest.raises(AssertionError, match="does not declare"):
        Cluster(alike(1)).serve()


def test_the_architecture_page_draws_the_declared_transitions():
    page = (REPOSITORY / "docs/architecture.md").read_text()
    drawn = re.findall(r"^ *(\w+) --> (\w+): (.+)$", page, re.MULTILINE)
    assert sorted(drawn) == sorted((source, target, why) for (source, target), why in DECLARED.items())
