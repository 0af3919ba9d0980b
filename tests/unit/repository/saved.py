"""Small repositories, and what `enginefleet validate` says of them."""

import json
from pathlib import Path

from click.testing import CliRunner

from e2e import models
from e2e.repositories import Files, write
from enginefleet.cli.main import main

DOUBLE = models.times(2).SerializeToString()


def ports(*, takes="x", gives="y", kind="FP32", dims="[4]"):
    return "".join(
        f' {side} {{ name: "{name}" data_type: TYPE_{kind} dims: {dims} }}'
        for side, name in (("input", takes), ("output", gives))
    )


def step(model, takes, gives, *, names=("x", "y"), version=-1):
    wires = f'input_map {{ key: "{names[0]}" value: "{takes}" }} output_map {{ key: "{names[1]}" value: "{gives}" }}'
    return f'step {{ model_name: "{model}" model_version: {version} {wires} }}'


def ensemble(*steps, batch=8):
    return f'platform: "ensemble" max_batch_size: {batch} {ports()} ensemble_scheduling {{ {" ".join(steps)} }}'


PIPELINE: Files = {
    "before/config.pbtxt": f'backend: "python" max_batch_size: 8 {ports()}',
    "before/1/model.py": "raise SystemExit('validate must not run this')",
    "net/config.pbtxt": f'platform: "onnxruntime_onnx" max_batch_size: 8 {ports()}',
    "net/1/model.onnx": DOUBLE,
    "all/config.pbtxt": ensemble(step("before", "x", "between"), step("net", "between", "y")),
}


def saved(directory: Path, changes: Files | None = None) -> Path:
    """PIPELINE, less the files that are changed to None."""
    files = PIPELINE | (changes or {})
    return write(directory, {name: content for name, content in files.items() if content is not None})


def validate(directory: Path, **spec) -> dict:
    spec = {"modelFormat": {"name": "triton"}, "storageUri": "s3://bucket/models", **spec}
    manifest = {"apiVersion": "enginefleet.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": "all"}}
    arguments = ["validate", "-", "--model", str(directory), "-o", "json"]
    result = CliRunner().invoke(main, arguments, input=json.dumps(manifest | {"spec": spec}), catch_exceptions=False)
    return json.loads(result.stdout)
