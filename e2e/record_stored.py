"""`python -m e2e.record_stored tests/stored/VERSION` records what this release stores, for later ones to open.

Further arguments name the cases to record, if not all of them.
"""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import SYSTEM, Json, is_ready, runtime_values
from e2e.harness.lab import DRAIN_SECONDS, Lab, open_lab
from e2e.models import checkpoints, repositories, tiny
from e2e.simulation import gpus
from e2e.simulation.llm_bases import ENGINE_VERSION
from enginefleet.api.model_status import ModelStatus
from enginefleet.api.tuning import TuningState
from tests.servers.s3 import S3Server

_QUICK = {"minReadySeconds": 1, "drainSeconds": DRAIN_SECONDS}
# One GPU serves, and the other is for a search and a rollout. A pass outlasts the simulation's own work on it.
_GPUS = [gpus.l4().but(pass_milliseconds=30), gpus.l4().but(pass_milliseconds=30)]


def _onnx(lab: Lab) -> None:
    _deploy(lab, storageUri=lab.host(tiny.times(2)), build={"maxBatchSize": 8})


def _int8(lab: Lab) -> None:
    """Leaves a calibration, a quantized engine, and a float release to go back to."""
    _deploy(lab, **_classifier(lab))
    lab.edit("m", build={"precision": "int8"})
    _wait_for_rest(lab)


def _tuned(lab: Lab) -> None:
    """Leaves a search's trials, and the release that has its winner."""
    tuning = {"enabled": True, "maxLatencyMs": 400, "timeoutSeconds": 120}
    (search,) = _deploy(lab, **_classifier(lab), build={"precision": "auto"}, tuning=tuning).tuning
    assert search.state == TuningState.TUNED, search.message


def _triton(lab: Lab) -> None:
    with repositories.shelf(lab) as shelf:
        _deploy(lab, **shelf.spec({f"times{n}/1/model.onnx": tiny.times(n).SerializeToString() for n in (2, 3)}))


def _tensorrt_llm(lab: Lab) -> None:
    checkpoint = checkpoints.tiny_llama(Path(tempfile.mkdtemp(dir=lab.web.directory)))
    uri = f"http://models.test:{lab.web.port}/{checkpoint.name}"
    _deploy(lab, storageUri=uri, modelFormat={"name": "tensorrt-llm"})


_CASES = {"onnx": _onnx, "int8": _int8, "tuned": _tuned, "triton": _triton, "tensorrt-llm": _tensorrt_llm}


def _classifier(lab: Lab) -> Json:
    samples = tiny.save_classifier_samples(lab.web.directory / "classifier.npz")
    validation = {"samplesUri": f"http://models.test:{lab.web.port}/{samples.name}", **tiny.CLASSIFIER_VALIDATION}
    return {"storageUri": lab.host(tiny.classifier()), "validation": validation}


def _deploy(lab: Lab, **spec: object) -> ModelStatus:
    lab.apply("m", **spec | {"rollout": _QUICK})
    return _wait_for_rest(lab)


def _wait_for_rest(lab: Lab) -> ModelStatus:
    """Waits until the release is good, any search has ended, and the node is assigned nothing else."""
    is_searched = lab.model("m").spec.is_searched

    def is_at_rest(status: ModelStatus) -> bool:
        has_ended = bool(status.tuning and status.tuning[0].is_settled)
        is_alone = [engine.revision for engine in lab.engines("one")] == [status.serving_revision]
        return is_ready(status) and not status.history.roll and has_ended == is_searched and is_alone

    return lab.wait("m", is_at_rest, 600)


def record(lab: Lab, directory: Path, runtime: Json, deploy: Callable[[Lab], None]) -> None:
    """Records the model `m`, which `deploy` leaves at rest on the node `one`."""
    lab.new_namespace()
    with S3Server(lab.cluster.host_address) as s3:
        s3.create_bucket("engines")
        secret = f"store-{s3.port}"  # a new name restarts the agents, which read it once
        lab.apply_secret(SYSTEM, secret, s3.environment)
        lab.install({"runtimes": {"default": runtime}, "engineStore": {"uri": "s3://engines/e", "secretName": secret}})
        lab.hardware(one=_GPUS)
        deploy(lab)
        (engine,) = lab.engines("one")
        key = f"e/{lab.model('m').status.history.deployed.revision.engine_key(lab.namespace, engine.gpu_class)}"
        wait_until("the upload", lambda: s3.client.list_objects_v2(Bucket="engines", Prefix=key)["KeyCount"])
        stored = s3.client.get_object(Bucket="engines", Key=key)
        directory.mkdir(parents=True)
        (directory / "store.tar").write_bytes(stored["Body"].read())

    documents = {
        "store": {"key": key, "metadata": stored["Metadata"]},
        "inferencemodel": json.loads(lab.kubectl("get", "imodel/m", "-o=json")),
        "gpunode": json.loads(lab.kubectl("get", "gpunode/one", "-o=json")),
    }
    for name, document in documents.items():
        (directory / f"{name}.json").write_text(json.dumps(document, indent=2) + "\n")
    for part in ("sources", "engines", "revisions"):
        shutil.copytree(lab.cache("one", part), directory / "cache" / part)
    lab.clear()


if __name__ == "__main__":
    release, cases = Path(sys.argv[1]).resolve(), {name: _CASES[name] for name in sys.argv[2:] or _CASES}
    with open_lab(get_cluster("e2e"), keep=bool(os.environ.get("KEEP_CLUSTER"))) as lab:
        for name, deploy in cases.items():
            is_llm = deploy is _tensorrt_llm
            runtime = runtime_values(lab.llm) | {"tensorrtLlmVersion": ENGINE_VERSION} if is_llm else {}
            record(lab, release / name, runtime, deploy)
        lab.install()
