"""Checks what must be true after every plan, whatever led to it."""

from collections import Counter

from enginefleet.api.model_status import ModelStatus
from enginefleet.api.names import READY_LABEL_PREFIX
from enginefleet.controller.decide.placement.assignments import FAN_OUT


def check_invariants(world):
    _check_status(world)
    _check_labels(world)
    orders = world.orders()
    if world.model.spec.build.scope == "Class":
        assert max(Counter(name for (_, name), order in orders.items() if order.compile).values(), default=0) <= 1
    fed = Counter(order.peers[0].url for order in orders.values() if order.peers)
    assert max(fed.values(), default=0) <= FAN_OUT


def _check_status(world):
    status = world.status
    (true,) = (condition.type for condition in status.conditions if condition.status == "True")
    assert true in ("Ready", "Reconciling", "Stalled")
    if true == "Ready":
        assert status.available_replicas >= world.model.spec.replicas
    assert all(failure.remedy and failure.message for failure in world.plan.failures)
    assert bool(status.last_failure_info) == bool(world.plan.failures)
    assert all(entry.copies.available + entry.copies.failed <= entry.copies.total for entry in status.gpu_classes)
    # Otherwise the operator would write it again at every pass.
    assert ModelStatus.model_validate(status.to_json() | {"history": status.history.without_defaults()}) == status


def _check_labels(world):
    """A ready label stands only where every GPU that a pod could get has a verified engine."""
    for name, node in world.nodes.items():
        for revision in (key.removeprefix(READY_LABEL_PREFIX) for key in node.labels if READY_LABEL_PREFIX in key):
            agent = world.agent(name)
            verified = {e.gpu_class for e in agent.engines if (e.revision, e.state) == (revision, "Ready")}
            gpus = agent.gpus
            if world.settings.serving.dra.enabled:
                request = world.object("ResourceClaimTemplate", revision)["spec"]["spec"]["devices"]["requests"][0]
                wishes = request.get("firstAvailable") or [request["exactly"]]
                expression = " ".join(wish["selectors"][0]["cel"]["expression"] for wish in wishes)
                gpus = [gpu for gpu in gpus if f'"{gpu.product}"' in expression]
            assert gpus
            assert all(gpu.gpu_class in verified and gpu.is_sound for gpu in gpus)
