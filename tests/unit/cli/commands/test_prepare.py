"""`enginefleet prepare`, and the checks of an ONNX file that it shares with `validate --model`."""

import json
import os
import subprocess
import sys

import onnx
import pytest
from click.testing import CliRunner

from enginefleet.cli.main import main
from enginefleet.transfer.tree import file_digest
from tests.onnx_models import dense, normal, save, small, unknown_operator
from tests.unit.engine.onnx.profiles.test_derive import counted, decoder


def manifest(**spec):
    head = {"apiVersion": "enginefleet.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": "m"}}
    return json.dumps(head | {"spec": {"storageUri": "https://models.example/m.onnx", **spec}})


def run(*arguments, text=None):
    return CliRunner().invoke(main, list(map(str, arguments)), input=text, catch_exceptions=False)


def answer(model, directory, text):
    result = run("prepare", save(model, directory), "-f", "-", "--out", directory / "out", "-o", "json", text=text)
    answered = json.loads(result.stdout)
    assert result.exit_code == (not answered["valid"])
    return answered


def test_the_json_has_every_input_and_the_graph_is_written(tmp_path):
    model = small("(float[n, 16] x, float gain) => (float[n, 16] y) { h = MatMul(x, w) y = Mul(h, gain) }")

    assert answer(model, tmp_path, manifest(build={"precision": "fp16"})) == {
        "valid": True,
        "problems": [],
        "profiles": [
            {"x": {"min": [1, 16], "opt": [4, 16], "max": [8, 16]}, "gain": {"min": [1], "opt": [1], "max": [1]}}
        ],
        "dynamicBatching": False,
    }
    onnx.checker.check_model(tmp_path / "out/model.onnx", full_check=True)


def test_without_a_manifest_it_says_what_the_uri_alone_gives(tmp_path):
    assert run("prepare", save(dense(), tmp_path), "--out", tmp_path / "out").stdout.splitlines() == [
        "Profile 0",
        "  x: min [1, 32], opt [4, 32], max [8, 32] (derived)",
        "Dynamic batching is on, with batches of up to 8",
        f"Wrote {tmp_path}/out/model.onnx",
    ]


@pytest.mark.parametrize(
    ("model", "text", "reason", "field"),
    [
        (dense(), manifest(replicas=-1), "InvalidSpec", "spec.replicas"),
        (dense(), f"{manifest()}\n{manifest()}", "InvalidSpec", ""),
        (dense(), manifest(sha256="a" * 64), "ChecksumMismatch", "spec.sha256"),
        (
            dense(),
            manifest(triton={"dynamicBatching": {"preferredBatchSizes": [16]}}),
            "InvalidSpec",
            "spec.triton.dynamicBatching.preferredBatchSizes",
        ),
        (unknown_operator(), manifest(), "UnsupportedOperator", "spec.storageUri"),
    ],
)
def test_a_problem_is_reported_as_validate_does(tmp_path, model, text, reason, field):
    assert [(found["reason"], found["field"]) for found in answer(model, tmp_path, text)["problems"]] == [
        (reason, field)
    ]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda graph: graph.node[0].input.pop(), "MatMul 'sum' has 1 inputs"),
        (lambda graph: graph.node.pop(0), "Tanh 'y' reads 'sum', which nothing makes"),
        (lambda graph: graph.node.pop(), "no node makes the output 'y'"),
        (lambda graph: graph.node[0].input.__setitem__(0, "y"), "has a cycle"),
        (lambda graph: graph.initializer[0].dims.append(2), "tensor 'w' cannot be read"),
        (lambda graph: graph.initializer[0].dims.append(9), "2048 bytes for 4608 values"),
    ],
)
def test_a_damaged_graph_is_named_so(tmp_path, damage, words):
    damage((model := dense()).graph)
    (problem,) = answer(model, tmp_path, manifest())["problems"]
    assert problem["reason"] == "CorruptONNX", problem
    assert words in problem["message"], problem


@pytest.mark.parametrize(("name", "weights"), [("model.onnx", None), ("other.onnx", "model.onnx.weights")])
def test_the_model_is_never_written_over(tmp_path, name, weights):
    model = small("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, large) }", large=normal(64, 64))
    path = save(model, tmp_path, weights).rename(tmp_path / name)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    result = run("prepare", path, "--out", tmp_path)

    assert result.exit_code == 2
    assert "choose another directory" in result.stderr
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_validate_refuses_a_profile_that_the_graph_cannot_run(tmp_path):
    text = manifest(build={"profiles": [{"*": {"min": [1, 1], "opt": [1, 8], "max": [1, 1024]}}]})
    result = run("validate", "-", "--model", save(counted(512), tmp_path), "-o", "json", text=text)
    (problem,) = json.loads(result.stdout)["problems"]
    assert problem["reason"] == "InvalidProfile"
    assert problem["field"] == "spec.build.profiles[0]"


@pytest.mark.parametrize(("compare", "reasons"), [(True, ["UnsupportedOperator"]), (False, [])])
def test_validate_takes_a_plugins_operator_only_where_outputs_are_not_compared(tmp_path, compare, reasons):
    text = manifest(validation={"compareOutputs": compare})
    result = run("validate", "-", "--model", save(unknown_operator(), tmp_path), "-o", "json", text=text)
    assert [problem["reason"] for problem in json.loads(result.stdout)["problems"]] == reasons


def test_without_onnx_runtime_validate_still_finds_limits_and_both_commands_name_the_extra(tmp_path):
    def without(*arguments):
        program = "import sys; sys.modules['onnxruntime'] = None; from enginefleet.cli.main import main; main()"
        return subprocess.run([sys.executable, "-c", program, *arguments], input=text, capture_output=True, text=True)

    text = manifest(build={"profiles": [{"*": {"min": [1, 1], "opt": [1, 8], "max": [1, 78]}}]})
    source = save(counted(), tmp_path)
    validated, prepared = (
        without("validate", "-", "--model", source),
        without("prepare", source, "--out", tmp_path / "o"),
    )

    assert "(InvalidProfile)" in validated.stdout
    assert all('pip install ".[builder]"' in done.stderr and done.returncode == 1 for done in (validated, prepared))


def test_every_process_writes_the_same(tmp_path):
    def written(seed):
        command = [sys.executable, "-c", "from enginefleet.cli.main import main; main()", "prepare", source, "-f", "-"]
        report = subprocess.check_output(
            [*command, "-o", "json", "--out", tmp_path / seed],
            input=manifest(build={"precision": "fp16"}).encode(),
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        return report, {file.name: file.read_bytes() for file in (tmp_path / seed).iterdir()}

    source = save(decoder("???"), tmp_path)
    assert written("1") == written("2")


@pytest.mark.parametrize("command", ["prepare", "validate"])
def test_sha256_beside_external_weights_is_refused_with_the_digest_to_use(tmp_path, command):
    path = tmp_path / "net.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights", size_threshold=0)
    arguments = {"prepare": [path, "-f", "-", "--out", tmp_path / "out"], "validate": ["-", "--model", path]}[command]

    def problems(**pins):
        return json.loads(run(command, *arguments, "-o", "json", text=manifest(**pins)).stdout)["problems"]

    (refusal,) = problems(sha256=file_digest(path))
    assert refusal["reason"] == "UnpinnedFiles"
    assert refusal["field"] == "spec.sha256"
    assert problems(digest=refusal["message"].split()[-1]) == []
    assert [found["reason"] for found in problems(digest=file_digest(path))] == ["ChecksumMismatch"]
