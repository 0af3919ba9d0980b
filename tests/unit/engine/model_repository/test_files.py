"""Each kind of file in a repository reaches the pod, or is named by `validate` and by `import`."""

import json

import pytest
from click.testing import CliRunner

from enginefleet.cli.main import main
from enginefleet.engine.model_repository.served.files import unchanged_files
from enginefleet.engine.model_repository.source.contents import read_repository
from tests.unit.engine.model_repository.repositories import (
    DOUBLE,
    PIPELINE,
    imported_spec,
    manifest,
    said,
    saved,
    validate,
)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("net/configs/a100.pbtxt", "model 'net': configs/a100.pbtxt: the pod's Triton reads only config.pbtxt"),
        ("before/configs/fast.pbtxt", "model 'before': configs/fast.pbtxt: "),
        ("net/1/sm86.plan", "1/sm86.plan: a plan fits one kind of GPU"),
        ("net/1/tokenizer.json", "1/tokenizer.json: an engine's version directory holds only its plan"),
        ("net/batchstrategy.so", "batchstrategy.so: this is left out"),
        ("net/1/libtriton_onnxruntime.so", "1/libtriton_onnxruntime.so: this is left out"),
        ("net/0/model.onnx", "0/: version_policy does not serve this version"),
        ("net/002/model.onnx", "002/: Triton does not read this name as a version"),
        ("before/1/.cache/hub/weights", "1/.cache/: a directory of this name is not fetched"),
        ("common/text.py", "common/: this is left out"),
        (".envs/text.tar.gz", ".envs/: this is left out"),
    ],
)
def test_a_file_that_a_pod_lacks_or_ignores_is_named(tmp_path, file, words):
    assert words in said(saved(tmp_path, {file: DOUBLE}))
    assert words in imported_spec(tmp_path)[1]


def test_all_other_files_reach_the_pod_without_a_word(tmp_path):
    own = ["net/labels.txt", "net/warmup/row", "before/.env", "before/1/lib/a.so", "before/env/bin/python3", "a.txt"]
    litter = [".git/HEAD", ".cache/huggingface/x", "before/1/__pycache__/model.pyc", "net/2/.gitkeep", "net/.DS_Store"]
    assert said(saved(tmp_path, dict.fromkeys(own + litter, "#!/bin/sh"))) == ""
    pod = unchanged_files(read_repository(tmp_path), {"net"}, {})
    assert set(own) - set(pod.source_files) == set()
    assert pod.executables == ["before/env/bin/python3"]


def test_a_program_that_loses_its_mode_is_named(tmp_path):
    saved(tmp_path, {"before/1/decode": b"\x7fELF", "before/1/words.txt": "a", "before/bin/run": "#!/bin/sh"})
    for path in tmp_path.rglob("*"):
        path.chmod(0o755)
    assert said(tmp_path) == "model 'before': 1/decode: in the pod, only the files in a bin/ directory are executable"


def test_a_configuration_in_utf_16_is_read_and_rewritten_for_triton(tmp_path):
    found = read_repository(saved(tmp_path, {"before/config.pbtxt": PIPELINE["before/config.pbtxt"].encode("utf-16")}))
    assert unchanged_files(found, {"net"}, {}).texts["before/config.pbtxt"].startswith("max_batch_size: 8\n")


def test_a_backend_in_python_is_not_found_beside_its_model(tmp_path):
    files = {"chat/config.pbtxt": 'backend: "vllm" runtime: "model.py"', "chat/1/model.py": ""}
    assert validate(saved(tmp_path, files))["problems"][0]["reason"] == "BackendMissing"


def test_validate_lists_the_models_with_the_backends_that_serve_them(tmp_path):
    files = {"old/config.pbtxt": "version_policy { all {} }", "old/1/model.onnx": DOUBLE, "old/3/model.onnx": DOUBLE}
    saved(tmp_path, files | {"net/configs/b.pbtxt": ""})
    spec = {"models": {"old": {"backend": "onnxruntime"}}}
    result = CliRunner().invoke(main, ["validate", "-", "--model", str(tmp_path)], input=json.dumps(manifest(**spec)))
    lines = [line.strip() for line in result.stdout.splitlines()]
    assert lines[1:5] == [
        "model all: ensemble; version 1",
        "model before: python; version 1",
        "model net: tensorrt; version 1",
        "model old: onnxruntime; versions 1, 3",
    ]
    assert result.exit_code == 0
    assert lines[-1][:36] == "note: model 'net': configs/b.pbtxt: "
    assert validate(tmp_path, **spec)["models"][3] == {"name": "old", "backend": "onnxruntime", "versions": [1, 3]}
