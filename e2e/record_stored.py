"""`python -m e2e.record_stored tests/stored/VERSION` records what this release stores, for later ones to open."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import wait_until
from e2e.harness.fleet import SYSTEM, runtime_values
from e2e.harness.lab import Lab, open_lab
from e2e.models import checkpoints, repositories, tiny
from e2e.simulation import gpus
from e2e.simulation.llm_bases import ENGINE_VERSION
from tests.servers.s3 import S3Server


def record(lab: Lab, directory: Path, runtime: dict, spec: Callable[[], dict]) -> None:
    """`spec` is called in the model's namespace, where it may put Secrets."""
    lab.new_namespace()
    with S3Server(lab.cluster.host_address) as s3:
        s3.create_bucket("engines")
        secret = f"store-{s3.port}"  # a new name restarts the agents, which read it once
        lab.apply_secret(SYSTEM, secret, s3.environment)
        lab.install({"runtimes": {"default": runtime}, "engineStore": {"uri": "s3://engines/e", "secretName": secret}})
        lab.hardware(one=[gpus.l4()])
        lab.apply("m", **spec())
        lab.wait_ready("m")
        wait_until("the upload", lambda: s3.client.list_objects_v2(Bucket="engines")["KeyCount"])
        (key,) = (entry["Key"] for entry in s3.client.list_objects_v2(Bucket="engines")["Contents"])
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
    release = Path(sys.argv[1]).resolve()
    with open_lab(get_cluster("e2e"), keep=bool(os.environ.get("KEEP_CLUSTER"))) as lab:
        lone = {"storageUri": lab.host(tiny.times(2)), "build": {"maxBatchSize": 8}}
        record(lab, release / "onnx", {}, lambda: lone)
        with repositories.shelf(lab) as shelf:
            files = {f"times{n}/1/model.onnx": tiny.times(n).SerializeToString() for n in (2, 3)}
            record(lab, release / "triton", {}, lambda: shelf.spec(files))
        checkpoint = checkpoints.tiny_llama(Path(tempfile.mkdtemp(dir=lab.web.directory)))
        uri = f"http://models.test:{lab.web.port}/{checkpoint.name}"
        record(
            lab,
            release / "tensorrt-llm",
            runtime_values(lab.llm) | {"tensorrtLlmVersion": ENGINE_VERSION},
            lambda: {"storageUri": uri, "modelFormat": {"name": "tensorrt-llm"}},
        )
        lab.install()
