"""`validate` reads a broken repository, the real Triton fails on it, and `diagnose` reads Triton's log."""

import os

import pytest

from e2e.models.repositories import write
from enginefleet.diagnosis import Reason, diagnose_text
from enginefleet.serving.tracebacks import python_failure
from tests.router.tritons import Triton
from tests.unit.engine.model_repository.repositories import ensemble, ports, step, validate

CODE = "class TritonPythonModel:\n    def execute(self, requests):\n        return []\n"
CONFIG = f'backend: "python" max_batch_size: 8 {ports()}'
WARMUP = (
    'model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 4 input_data_file:'
    ' "row" } } }'
)
PACKED = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }'
INVALID = Reason.INVALID_REPOSITORY


def pipeline(*steps, batch=8):
    return {"all/config.pbtxt": ensemble(*steps, batch=batch), "all/1/.keep": ""}


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


# Where the two reasons differ, Triton's words say more than that the repository is invalid.
FAULTS = {
    "syntax": ({"m/1/model.py": f"{CODE}def (:\n"}, Reason.PYTHON_MODEL_FAILED),
    "backend": ({"m/config.pbtxt": CONFIG.replace("python", "warp")}, Reason.BACKEND_MISSING),
    "step": (pipeline(step("absent", "x", "y")), INVALID),
    "indent": long({"m/1/model.py": f"{CODE}  pass\n"}, Reason.PYTHON_MODEL_FAILED),
    "name": long({"m/config.pbtxt": f'name: "other" {CONFIG}'}, INVALID),
    "no backend": long({"m/config.pbtxt": ports(), "m/1/model.py": None, "m/1/weights": "1"}, INVALID),
    "labels": long({"m/config.pbtxt": CONFIG.removesuffix("}") + 'label_filename: "names.txt" }'}, INVALID),
    "warmup": long({"m/config.pbtxt": f"{CONFIG} {WARMUP}"}, INVALID),
    "environment": long({"m/config.pbtxt": f"{CONFIG} {PACKED}"}, INVALID),
    "step's version": long(pipeline(step("m", "x", "y", version=3)), INVALID),
    "step's input": long(pipeline(step("m", "x", "y", names=("z", "y"))), INVALID),
    "step's output": long(pipeline(step("m", "x", "y", names=("x", "z"))), INVALID),
    "step's batch": long(pipeline(step("m", "x", "y"), batch=16), INVALID),
    "step's type": long(
        pipeline(step("m", "x", "y")) | {"m/config.pbtxt": CONFIG.replace("FP32", "INT32")},
        INVALID,
    ),
    "no steps": long(pipeline(), INVALID),
    "loose end": long(pipeline(step("m", "x", "between")), INVALID),
    "two makers": long(pipeline(step("m", "x", "y"), step("m", "x", "y")), INVALID),
    "circle": long(pipeline(step("all", "x", "y")), INVALID),
    "text": long({"m/config.pbtxt": f"{CONFIG} max_batch: 1"}, Reason.TRITON_CONFIG_INVALID),
    "no version": long({"m/1/model.py": None}, Reason.SOURCE_NOT_FOUND),
    "version": long(
        {"m/config.pbtxt": f"{CONFIG} version_policy {{ specific {{ versions: 2 }} }}"}, Reason.SOURCE_NOT_FOUND
    ),
}


def saved(directory, changes):
    files = {"m/config.pbtxt": CONFIG, "m/1/model.py": CODE} | changes
    return write(directory, {name: content for name, content in files.items() if content is not None})


def log_of_triton(repository, capfd):
    server = Triton(repository, f"127.78.{os.getpid() % 250}.1", {}, ["--log-info=true"])
    try:
        assert server.exit_status() != 0
    finally:
        server.stop()
    print(log := "".join(capfd.readouterr()))
    return log


@pytest.mark.parametrize(("changes", "reason"), FAULTS.values(), ids=FAULTS)
def test_diagnose_knows_a_fault_that_validate_names(tmp_path, capfd, changes, reason):
    repository = saved(tmp_path, changes)
    assert diagnose_text(log_of_triton(repository, capfd)).reason is reason
    assert [problem["reason"] for problem in validate(repository)["problems"]] in ([reason], [INVALID])


@pytest.mark.parametrize(
    ("code", "reason", "words"),
    [
        (f"{CODE}def (:\n", Reason.PYTHON_MODEL_FAILED, "line 4"),
        long("pass\n", Reason.PYTHON_MODEL_FAILED, "TritonPythonModel"),
        long("raise KeyError('warp')\n", Reason.PYTHON_MODEL_FAILED, "m/1/model.py(1)"),
        long("import warp\n", Reason.MISSING_PYTHON_MODULE, "warp"),
    ],
    ids=["syntax", "class", "exception", "import"],
)
def test_a_pod_and_diagnose_say_the_same_of_a_python_model(tmp_path, capfd, code, reason, words):
    """Each model that depends on it fails too, and later."""
    log = log_of_triton(saved(tmp_path, {"m/1/model.py": code} | pipeline(step("m", "x", "y"))), capfd)
    last_words = python_failure(log.splitlines(keepends=True))
    assert last_words.get("reason") == reason
    assert diagnose_text(log).reason == reason
    assert words in last_words["message"]
