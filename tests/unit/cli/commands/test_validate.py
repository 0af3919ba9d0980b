"""How `enginefleet validate` reads and reports. tests/api/test_crds.py compares its verdicts with the API server's."""

import hashlib
import json

import pytest
import yaml
from click.testing import CliRunner

from enginefleet.cli.main import main
from tests.onnx_models import dense, save

GOOD = """\
apiVersion: enginefleet.dev/v1alpha1
kind: InferenceModel
metadata:
  name: model  # größe
spec:
  storageUri: s3://bucket/model.onnx
"""
BAD = GOOD + "  replicas: -1\n"
SERVICE = "apiVersion: v1\nkind: Service\nmetadata: {name: other}\nspec: {ports: []}\n"


def as_json(text: str, **style) -> str:
    return json.dumps(yaml.safe_load(text), **style)


FORMS = {
    "plain": str.encode,
    "bom-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "documents": lambda text: f"---\n# nothing\n---\n{SERVICE}---\n{text}---\n".encode(),
    "json-with-tabs": lambda text: as_json(text, indent="\t").encode("utf-8-sig"),
    "json-stream": lambda text: f"{as_json(SERVICE)}\n{as_json(text)}\n".encode(),
    "list": lambda text: f'{{"apiVersion": "v1", "kind": "List", "items": [{as_json(text)}]}}'.encode(),
}


def problems(content: str | bytes, *options) -> list[tuple[str, str, str]]:
    result = CliRunner().invoke(main, ["validate", "-", "--output", "json", *map(str, options)], input=content)
    report = json.loads(result.stdout)
    assert report["valid"] == (not report["problems"])
    assert result.exit_code == (1 if report["problems"] else 0)
    return [(problem["reason"], problem["field"], problem["message"]) for problem in report["problems"]]


@pytest.mark.parametrize("form", FORMS)
def test_it_takes_what_kubectl_takes(form):
    assert problems(FORMS[form](GOOD)) == []
    assert problems(FORMS[form](BAD)) == [
        ("InvalidSpec", "spec.replicas", "must be greater than or equal to 0, not -1")
    ]


@pytest.mark.parametrize(
    "lines",
    [
        "validation: {maxRelativeError: 1e-2}",
        "podLabels: {released: 2026-01-01}",
        "podAnnotations: {window: 12:30, operator: =}",
        "resources: {limits: &limits {cpu: 1}, requests: {<<: *limits}}",
        "resources: {limits: &limits {cpu: 2}, requests: {<<: *limits, cpu: 1}}",
        "build:",
        "replicas: 2.0",
    ],
)
def test_yaml_means_what_it_means_to_kubectl(lines):
    assert problems(f"{GOOD}  {lines}\n") == []


@pytest.mark.parametrize(
    ("line", "field", "message"),
    [
        ("replcas: 2", "spec.replcas", "unknown field; did you mean replicas?"),
        ("build: {max_batch_size: 8}", "spec.build.max_batch_size", "unknown field; did you mean maxBatchSize?"),
        ("precision: fp16", "spec.precision", "unknown field; did you mean spec.build.precision?"),
        ("modelFormat: {zzz: 1}", "spec.modelFormat.zzz", "unknown field; known here: name"),
        (
            "build: {precision: int4}",
            "spec.build.precision",
            "must be 'fp32', 'fp16', 'int8', 'fp8' or 'auto', not \"int4\"",
        ),
        (
            "build: {precision: int8}",
            "spec.validation",
            "needs real inputs in samplesUri: the precisions int8, fp8 and auto are calibrated and judged on them",
        ),
        ("env: [{name: A, value: y}]", "spec.env[0].value", "must be text: put it in quotes"),
        ("podLabels: {version: 1.0}", "spec.podLabels.version", "must be text: put it in quotes"),
        (
            "resources: {limits: {cpu: 0.5}}",
            "spec.resources.limits.cpu",
            'must be a whole number, or text such as "0.5" or "500m"',
        ),
    ],
)
def test_a_message_says_what_to_write(line, field, message):
    assert problems(f"{GOOD}  {line}\n") == [("InvalidSpec", field, message)]


@pytest.mark.parametrize(
    ("right", "wrong", "field"),
    [
        ("v1alpha1", "v1", "apiVersion"),
        ("enginefleet.dev", "enginefleet.io", "apiVersion"),
        ("apiVersion: enginefleet.dev/v1alpha1\n", "", "apiVersion"),
        ("InferenceModel", "InferenceModle", "kind"),
        ("kind: InferenceModel\n", "", "kind"),
        ("  name: model", "  name: model\n  namespace: Team", "metadata.namespace"),
        ("  name: model", "  name: model\n  labels: {version: 1}", "metadata.labels.version"),
    ],
)
def test_a_typo_in_the_header_is_not_taken_for_another_kind(right, wrong, field):
    assert [found for _, found, _ in problems(GOOD.replace(right, wrong))] == [field]


def test_offline_text_says_what_was_not_checked_and_json_does_not():
    text, report = (CliRunner().invoke(main, ["validate", "-", "-o", form], input=GOOD) for form in ("text", "json"))
    assert text.stdout == "-: model: valid\n"
    assert "Add --server" in text.stderr
    assert json.loads(report.output) == {"valid": True, "problems": []}


def test_a_flag_for_the_cluster_needs_server():
    result = CliRunner().invoke(main, ["validate", "-", "--namespace=team"], input=GOOD)
    assert result.exit_code == 2
    assert "need --server" in result.stderr


def test_another_projects_kind_of_the_same_name_is_left_alone():
    other = BAD.replace("enginefleet.dev", "inference.networking.x-k8s.io")
    result = CliRunner().invoke(main, ["validate", "-"], input=other)
    assert result.exit_code == 0
    assert result.stderr == "No InferenceModel found, so nothing was checked.\n"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (GOOD.replace("  name", "\tname"), r"on line 4: '\tname: model"),
        (GOOD.replace("kind: ", "kind:\xa0"), r"on line 2: 'kind:\xa0InferenceModel'"),
        ("# nothing\n---\n", "there is no Kubernetes object here"),
        (GOOD.encode("latin-1"), "not YAML or JSON"),
        ('{"kind": ', "not YAML or JSON"),
        (GOOD + "  replicas: 1\n  build: {}\n  'replicas': 2\n", "'replicas' is given twice, on lines 7 and 9"),
        (GOOD + "  env: [{name: A, name: B}]\n", "'name' is given twice, on line 7"),
        (GOOD + GOOD, "'apiVersion' is given twice, on lines 1 and 7"),
        (as_json(GOOD) + '{"kind": "a", "kind": "b"}', "'kind' is given twice"),
        (GOOD + "  a0: &a0 [1]\n" + "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases"),
        ("just words", "not a Kubernetes object"),
        (dense().SerializeToString(), "not YAML or JSON"),
    ],
    ids=[
        "tab",
        "no-break-space",
        "empty",
        "latin-1",
        "cut-json",
        "twice",
        "inline",
        "joined",
        "json",
        "aliases",
        "text",
        "onnx",
    ],
)
def test_an_unreadable_file_is_a_problem_and_no_crash(content, words):
    ((reason, field, message),) = problems(content)
    assert reason == "InvalidSpec", message
    assert field == "", message
    assert words in message, message


def test_every_file_of_a_directory_is_reported_by_name(tmp_path):
    for name, text in {"a.yaml": GOOD, "b.yml": BAD, "notes.txt": "{"}.items():
        (tmp_path / name).write_text(text)
    text, report = (CliRunner().invoke(main, ["validate", str(tmp_path), "-o", form]) for form in ("text", "json"))
    assert text.stdout.splitlines() == [
        f"{tmp_path}/a.yaml: model: valid",
        f"{tmp_path}/b.yml: model: invalid",
        "  spec.replicas: must be greater than or equal to 0, not -1 (InvalidSpec)",
    ]
    assert json.loads(report.stdout)["problems"][0]["message"].startswith(f"{tmp_path}/b.yml: model: must be")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("build: {maxBatchSize: 8}\n  sha256: SUM", []),
        ("replicas: 1", []),
        ("build: {profiles: [{y: {min: [1], opt: [1], max: [1]}}]}", [("InvalidProfile", "spec.build.profiles[0]")]),
        (f"sha256: {'a' * 64}", [("ChecksumMismatch", "spec.sha256")]),
        (
            "build: {maxBatchSize: 8}\n  validation: {samples: [{x: {shape: [1], data: [1]}}]}",
            [("InvalidSamples", "spec.validation.samples[0]")],
        ),
        (
            "build: {maxBatchSize: 8}\n  triton: {dynamicBatching: {preferredBatchSizes: [16]}}",
            [("InvalidSpec", "spec.triton.dynamicBatching.preferredBatchSizes")],
        ),
    ],
)
def test_the_spec_is_checked_against_the_model(tmp_path, lines, expected):
    model = save(dense(), tmp_path)
    manifest = f"{GOOD}  {lines}\n".replace("SUM", hashlib.sha256(model.read_bytes()).hexdigest().upper())
    assert [problem[:2] for problem in problems(manifest, "--model", model)] == expected


def test_a_bad_model_is_reported_beside_a_bad_spec(tmp_path):
    (tmp_path / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert [problem[:2] for problem in problems(BAD, "--model", tmp_path / "model.onnx")] == [
        ("InvalidSpec", "spec.replicas"),
        ("GitLFSPointer", "spec.storageUri"),
    ]


AUTOSCALED = GOOD + "  autoscaling: {maxReplicas: 9, targetLatencyMs: 100}\n"
IN_TEAM = AUTOSCALED.replace("metadata:\n", "metadata:\n  namespace: team\n")


def hpa(name="model", kind="InferenceModel", **metadata):
    spec = {"scaleTargetRef": {"kind": kind, "name": name}}
    return {"kind": "HorizontalPodAutoscaler", "metadata": {"name": "h", **metadata}, "spec": spec}


@pytest.mark.parametrize(
    ("model", "other", "note"),
    [
        (AUTOSCALED + "  replicas: 3\n", hpa("another"), "spec.replicas: 3 has no effect"),
        (AUTOSCALED, hpa(), "HorizontalPodAutoscaler h targets this model"),
        (IN_TEAM, hpa(), "HorizontalPodAutoscaler h targets this model"),
        (IN_TEAM, hpa(namespace="elsewhere"), None),
        (AUTOSCALED + "  replicas: 0\n", hpa(kind="Deployment"), None),
        (AUTOSCALED, hpa() | {"metadata": [], "spec": {"scaleTargetRef": "model"}}, None),
        (GOOD + "  replicas: 3\n", hpa(), None),
    ],
)
def test_what_has_no_effect_beside_autoscaling_is_noted(tmp_path, model, other, note):
    (tmp_path / "model.yaml").write_text(model, encoding="utf-8")
    (tmp_path / "other.json").write_text(json.dumps({"apiVersion": "autoscaling/v2"} | other))
    result = CliRunner().invoke(main, ["validate", str(tmp_path), "-o", "json"])
    assert json.loads(result.stdout)["valid"]
    assert [note in line for line in result.stderr.splitlines()] == [True] * bool(note)
