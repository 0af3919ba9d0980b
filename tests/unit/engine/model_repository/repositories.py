"""Small repositories, and what `enginefleet validate` says of them."""

import json
from pathlib import Path

import yaml
from click.testing import CliRunner
from onnx import parser

from e2e.models import tiny
from e2e.models.repositories import Files, write
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.cli.main import main
from enginefleet.engine.model_repository.served.backends import STOCK_BACKENDS
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.model_repository.verify import verify
from enginefleet.engine.task import VERIFIED_FILE, Task, VerificationResult

DOUBLE = tiny.times(2).SerializeToString()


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
    """Writes PIPELINE with these changes. A file that is changed to None is left out."""
    files = PIPELINE | (changes or {})
    return write(directory, {name: content for name, content in files.items() if content is not None})


def manifest(**spec) -> dict:
    spec = {"modelFormat": {"name": "triton"}, "storageUri": "s3://bucket/models", **spec}
    return {
        "apiVersion": "enginefleet.dev/v1alpha1",
        "kind": "InferenceModel",
        "metadata": {"name": "all"},
        "spec": spec,
    }


def validate(directory: Path, **spec) -> dict:
    arguments = ["validate", "-", "--model", str(directory), "-o", "json"]
    result = CliRunner().invoke(main, arguments, input=json.dumps(manifest(**spec)), catch_exceptions=False)
    return json.loads(result.stdout)


def said(directory: Path, **spec) -> str:
    """Returns the warnings of `validate` for a repository that is valid."""
    report = validate(directory, **spec)
    assert report["valid"], report
    return "\n".join(report["notes"])


def imported_spec(directory: Path) -> tuple[dict | None, str]:
    """Returns the spec that `enginefleet import` writes, and what it prints on stderr."""
    result = CliRunner().invoke(main, ["import", str(directory), "--storage-uri=s3://b/m"], catch_exceptions=False)
    return None if result.exit_code else yaml.safe_load(result.stdout)["spec"], result.stderr


def graph(body: str, signature: str = "(float[n, 4] x) => (float[n, 4] y)") -> bytes:
    header = '<ir_version: 9, opset_import: ["": 17, "ours": 1]>'
    return parser.parse_model(f"{header} g {signature} {{ {body} }}").SerializeToString()


MIXING = graph("mean = ReduceMean<axes = [0]>(x) y = Add(x, mean)")
"""A row that is alone gets twice its values."""


def verified(directory: Path, monkeypatch, files: Files) -> VerificationResult:
    """Returns the verification result of a repository whose ONNX models all have `backend: onnxruntime`."""
    source, backends = write(directory / "source", files), directory / "backends"
    write(backends, {f"{name}/library": "" for name in STOCK_BACKENDS})
    monkeypatch.setattr("enginefleet.engine.model_repository.served.backends._BACKENDS_DIRECTORY", backends)
    members = read_repository(source).members()
    kept = {member.name: {"backend": "onnxruntime"} for member in members if member.graphs}
    revision = Revision(
        runtime_name="r", runtime=Runtime(triton_image="triton"), source_digest="d", members=members, models=kept
    )
    verify(Task(model="all", revision=revision, source=source), directory)
    return VerificationResult.model_validate_json((directory / VERIFIED_FILE).read_bytes())
