"""What an edit of a repository compiles, and how fast a source is fetched beside boto3's own download."""

import os
import shutil
import statistics
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from e2e.cluster.provider import get_cluster
from e2e.cluster.shell import run
from e2e.harness.lab import open_lab
from e2e.models import repositories, tiny
from e2e.simulation import gpus
from enginefleet.api.source.fetch import REQUEST_VARIABLE, FetchRequest, SourcePolicy
from tests.servers.s3 import S3Server

_FILES, _FILE_BYTES, _ROUNDS = 20, 100_000_000, 5
_BOTO3 = """
import sys, boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager
client = boto3.client("s3")
keys = [entry["Key"] for entry in client.list_objects_v2(Bucket="models")["Contents"]]
with create_transfer_manager(client, TransferConfig()) as manager:
    for download in [manager.download("models", key, f"{sys.argv[1]}/{n}") for n, key in enumerate(keys)]:
        download.result()
"""


def measure_rebuilds() -> dict[str, float]:
    with open_lab(get_cluster("bench")) as lab, repositories.shelf(lab) as shelf:
        lab.new_namespace()
        lab.hardware(one=[gpus.l4(), gpus.l4()], two=[gpus.a100()])
        files, counts, known = repositories.example(), [], None
        for version in (files, repositories.with_edited_code(files)):
            # The edit renames an output, which would be held.
            rollout = {"rollout": {"holdOnInterfaceChange": False}}
            lab.apply("embedder", **repositories.EXAMPLE_SPEC | shelf.spec(version) | rollout)
            known = lab.wait(
                "embedder",
                lambda s, old=known: (s.state, s.engines) == ("Ready", "2/2") and s.serving_revision != old,
                300,
            ).serving_revision
            counts.append(repositories.compilations(lab, ["one", "two"], known))
        return {"repository_first_builds": counts[0], "repository_rebuilds": counts[1]}


def measure_fetch() -> dict[str, float]:
    """Each is a process of its own, as in a pod, and they take turns."""
    with S3Server() as s3, TemporaryDirectory() as scratch:
        s3.create_bucket("models")
        s3.client.put_object(Bucket="models", Key="r/m/1/model.onnx", Body=tiny.times(2).SerializeToString())
        for number in range(_FILES):
            s3.client.put_object(Bucket="models", Key=f"r/m/part-{number}", Body=os.urandom(_FILE_BYTES))
        secret, target = Path(scratch, "secret"), Path(scratch, "model")
        repositories.write(secret, s3.environment)
        request = FetchRequest(
            uri="s3://models/r",
            format="triton",
            directory=str(target),
            secret_directory=str(secret),
            policy=SourcePolicy(allow_local_addresses=True),
        )

        def seconds(*arguments: str, env: dict[str, str]) -> float:
            target.mkdir()
            os.sync()
            began = time.perf_counter()
            run(sys.executable, *arguments, env=env)
            elapsed = time.perf_counter() - began
            shutil.rmtree(target)
            return elapsed

        ours, theirs = [], []
        for _ in range(_ROUNDS):
            asked = {REQUEST_VARIABLE: request.model_dump_json(by_alias=True)}
            ours.append(seconds("-m", "enginefleet.source.fetch", f"{scratch}/message", env=asked))
            theirs.append(seconds("-c", _BOTO3, str(target), env=s3.environment))
    figures = {"fetch_s": statistics.median(ours), "fetch_boto3_s": statistics.median(theirs)}
    return figures | {"fetch_ratio": figures["fetch_s"] / figures["fetch_boto3_s"]}
