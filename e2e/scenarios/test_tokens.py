"""Rotating a model's tokens, with real kubelets and agents."""

import threading

from e2e.cluster.shell import wait_until
from e2e.harness.tokens import opened_by, paths_of, rotate, transfer_token
from e2e.models import tiny
from e2e.simulation import gpus
from enginefleet.api.tokens import legacy_token
from tests.servers.files import FileServer


class _GatedServer(FileServer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.gate = threading.Event()

    def answer(self, request):
        self.gate.wait(50)
        return super().answer(request)


def test_a_rotation_closes_the_old_tokens_and_repeats_no_work(lab):
    lab.hardware(one=[gpus.l4()], two=[gpus.l4()])
    path = lab.host(tiny.times(2)).split("/", 3)[3]
    with _GatedServer(lab.web.directory, lab.cluster.host_address) as origin:
        lab.serve("m", f"http://models.test:{origin.port}/{path}", replicas=0, placement={"everywhere": True})
        wait_until("the download to begin", lambda: origin.requests)
        rotate(lab, "m")  # the source pod has started with the hash of the first token
        origin.gate.set()
        lab.wait("m", lambda s: s.state == "Ready" and s.gpu_classes[0].copies.available == 2, 60)
    engines = lab.engines("one") + lab.engines("two")
    assert len(origin.requests) == 1
    assert sorted(engine.origin for engine in engines) == ["Compiled", "Peer"]

    model, paths, old = lab.model("m"), paths_of(lab, "m"), transfer_token(lab, "one", "m")
    tokens = (old, model.status.log_token, legacy_token(model.metadata))
    assert [opened_by(lab, "one", paths, token) for token in tokens] == [["source", "engine"], ["log"], []]
    assert old not in lab.kubectl("get", "imodel,all,events,configmaps", "-o=json")

    rotate(lab, "m")
    for node in ("one", "two"):
        wait_until("the old tokens to close", lambda n=node: not any(opened_by(lab, n, paths, t) for t in tokens))
        assert opened_by(lab, node, paths, transfer_token(lab, node, "m")) == ["source", "engine"]
    assert "l4-sm89" in lab.cli("logs", "m")
    assert lab.engines("one") + lab.engines("two") == engines
