"""`enginefleet history` and `rollback`, after the files have gone from their source."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from urllib.parse import urlsplit

import openai
import pytest

from e2e.clients.load import steady_load
from e2e.cluster.shell import CommandError, wait_until
from e2e.harness.lab import DRAIN_SECONDS
from e2e.llm.fixtures import TOKEN, apply_example, hub
from e2e.models import checkpoints, tiny
from e2e.simulation import gpus
from enginefleet.kube import kinds

__all__ = ["apply_example", "hub"]


def rolled_out(lab, name="model"):
    return lab.wait(name, lambda status: status.state == "Ready" and not status.history.roll)


def kubectl_apply(lab, uri):
    rollout = {"drainSeconds": DRAIN_SECONDS, "minReadySeconds": 1}
    spec = {"storageUri": uri, "build": {"maxBatchSize": 8}, "rollout": rollout, "router": {"replicas": 1}}
    lab.kubectl("apply", "-f=-", input=json.dumps(kinds.INFERENCE_MODEL.manifest({"name": "model"}, spec=spec)))
    return rolled_out(lab)


def delete_source(lab, uri):
    (lab.web.directory / urlsplit(uri).path.lstrip("/")).unlink()


def factor(lab):
    return int(lab.infer("model", tiny.X)[0, 0])


def test_the_previous_release_comes_back_on_a_new_node_after_its_source_is_deleted(lab):
    two_gpus = [gpus.l4(), gpus.l4()]
    lab.hardware(one=two_gpus)
    first_uri, second_uri = lab.host(tiny.times(2)), lab.host(tiny.times(3))
    first, second = kubectl_apply(lab, first_uri), kubectl_apply(lab, second_uri)
    delete_source(lab, first_uri)

    lab.hardware(one=two_gpus, two=two_gpus)
    wait_until("the new node to hold both", lambda: len(lab.agent("two").interfaces) == 2)
    lab.hardware(two=two_gpus)
    with steady_load(lab, "model") as tallies:
        wait_until("answers", lambda: all(tally.factors for tally in tallies.values()))
        assert json.loads(lab.cli("rollback", "model", "-o", "json"))["release"] == first.serving_release
        assert rolled_out(lab).serving_release == first.serving_release
        wait_until("the earlier answers", lambda: all(tally.factors[2] for tally in tallies.values()))
    assert {client: tally.failures for client, tally in tallies.items() if tally.failures} == {}
    assert [pod["spec"]["nodeName"] for pod in lab.pods("model")] == ["two"]
    assert [engine.origin for engine in lab.engines("two", first.serving_revision)] == ["Peer"]

    releases = json.loads(lab.cli("history", "model", "-o", "json"))["releases"]
    assert [(each["name"], each["outcome"], each["storageUri"]) for each in releases] == [
        (first.serving_release, "Serving", first_uri),
        (second.serving_release, "Replaced", second_uri),
        (first.serving_release, "Replaced", first_uri),
    ]
    assert all(each["requestsPerSecond"]["l4-sm89"] > 0 and each["relativeError"] < 1e-3 for each in releases)

    kubectl_apply(lab, second_uri)  # which must drop the digest that the rollback set
    assert factor(lab) == 3


@pytest.mark.long
def test_an_older_release_comes_from_its_source_or_is_refused(lab):
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    uris = [lab.host(tiny.times(times)) for times in (2, 3, 4, 5)]
    gone, kept, _, _ = (kubectl_apply(lab, uri).serving_release for uri in uris)
    delete_source(lab, uris[0])
    specs = lab.model("model").status.history.release_specs
    for name in (gone, kept):
        shutil.rmtree(lab.cache("one", "sources", specs[name].sources["model"]))
    before = lab.wait("model", lambda status: [each.on_nodes for each in status.releases] == [True, True, False, False])

    with pytest.raises(CommandError, match=r"nothing changed\. SourceNotFound"):
        lab.cli("rollback", "model", "--to", gone)
    assert lab.model("model").metadata.generation == before.observed_generation
    wait_until("the source pod to go", lambda: not lab.pods("model", "source"))

    lab.cli("rollback", "model", "--to", kept)
    assert rolled_out(lab).serving_release == kept
    assert factor(lab) == 3


@pytest.mark.long
def test_a_language_model_goes_back_under_openais_client(lab, apply_example, hub, tmp_path):
    name, stop = "smollm-chat", Event()
    lab.hardware(one=[gpus.l4(), gpus.l4()])
    checkpoint = checkpoints.narrow_smollm(tmp_path)
    apply_example(name, checkpoint, {"router": {"replicas": 1}}, backend="pytorch")
    first, uri = rolled_out(lab, name), lab.model(name).spec.storage_uri
    (checkpoint / "config.json").write_text((checkpoint / "config.json").read_text() + "\n")
    hub.publish("team/retrained", checkpoint, token=TOKEN)
    lab.edit(name, storageUri="hf://team/retrained")
    second = rolled_out(lab, name)
    hub.publish(uri.removeprefix("hf://"), checkpoint, token="no longer yours")

    def chat(client):
        releases = set()
        while not stop.wait(0.05):
            messages = [{"role": "user", "content": "a, a."}]
            answer = client.chat.completions.with_raw_response.create(model=name, messages=messages, max_tokens=8)
            releases.add(answer.headers["enginefleet-release"])
        return releases

    with (
        lab.address(name, "http") as address,
        openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0, timeout=60) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        chats = pool.submit(chat, client)
        try:
            lab.cli("rollback", name)
            assert rolled_out(lab, name).serving_release == first.serving_release
        finally:
            stop.set()
        assert chats.result() == {first.serving_release, second.serving_release}
