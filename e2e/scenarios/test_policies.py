"""A tenant's namespace under ordinary policies."""

from e2e.cluster.shell import wait_until
from e2e.disruptions import policies
from e2e.models import tiny
from e2e.simulation import gpus


def test_a_model_starts_under_quotas_limits_and_a_required_label_beside_one_that_fits_nowhere(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    containers = {"type": "Container", "default": {"memory": "200Mi"}, "max": {"memory": "2Gi"}}
    claims = {"type": "PersistentVolumeClaim", "min": {"storage": "1Gi"}}
    compliant = {"podLabels": {"team": "search"}, "resources": {"limits": {"memory": "1Gi"}}}

    def placeholder_nodes():
        return [pod["spec"].get("nodeName") for pod in lab.system_pods("placeholder")]

    with (
        policies.quota(lab, {"limits.memory": "8Gi", "requests.nvidia.com/gpu": "2"}),
        policies.limit_range(lab, containers, claims),
        policies.required_label(lab, "team"),
    ):
        lab.serve("unlabelled", tiny.times(2))
        lab.serve("nowhere", tiny.times(2), replicas=2, acceleratorSelector={"products": ["H100"]}, **compliant)
        assert (
            "the label team is required"
            in lab.wait("unlabelled", lambda s: s.last_failure_info).last_failure_info.message
        )
        lab.wait("nowhere", lambda s: s.last_failure_info and s.placeholders == 2)
        wait_until("the placeholders to wait for another node", lambda: placeholder_nodes() == [None, None])

        lab.serve("sound", tiny.times(3), replicas=2, **compliant)
        lab.wait_ready("sound")
        assert lab.infer("sound", tiny.X).tolist() == [[3, 6, 9, 12]]
