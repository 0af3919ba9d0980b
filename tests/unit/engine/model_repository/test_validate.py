"""What is refused in a repository without a cluster, and what is taken as it was saved."""

import pytest

from e2e.models import tiny
from enginefleet.engine.model_repository.source.contents import read_repository
from tests.unit.engine.model_repository.repositories import DOUBLE, PIPELINE, ensemble, ports, saved, step, validate

BEFORE = step("before", "x", "between")
ONNX = 'backend: "onnxruntime" max_batch_size: 8'
FAULTS = {
    "step 2 calls 'nett', which is not a model": {"all/config.pbtxt": ensemble(BEFORE, step("nett", "between", "y"))},
    "calls version 2 of 'net', which serves [1]": {
        "all/config.pbtxt": ensemble(BEFORE, step("net", "between", "y", version=2))
    },
    "the tensor 'betwen', which nothing gives": {"all/config.pbtxt": ensemble(BEFORE, step("net", "betwen", "y"))},
    "gives 'net' nothing for its input 'x'": {
        "all/config.pbtxt": ensemble(BEFORE, step("net", "between", "y", names="zy"))
    },
    "maps the output 'z', but": {"all/config.pbtxt": ensemble(BEFORE, step("net", "between", "y", names="xz"))},
    "the tensor 'y' is both": {"all/config.pbtxt": ensemble(step("before", "x", "y"), step("net", "x", "y"))},
    "max_batch_size is 9, but 'before'": {"all/config.pbtxt": ensemble(BEFORE, step("net", "between", "y"), batch=9)},
    "in a circle: all -> all": {"all/config.pbtxt": ensemble(step("all", "x", "y"))},
    "is FP32 as the ensemble's input, but INT32": {"before/config.pbtxt": f'backend: "python" {ports(kind="INT32")}'},
    "is [-1, 4] as the ensemble's input, but [5]": {"before/config.pbtxt": f'backend: "python" {ports(dims="[5]")}'},
    "model 'net': config.pbtxt has the input 'image', but": {"net/config.pbtxt": ONNX + ports(takes="image")},
    "as FP16, but net/1/model.onnx has FP32": {"net/config.pbtxt": ONNX + ports(kind="FP16")},
    "[-1, -1, 4], batch axis included": {"net/config.pbtxt": ONNX + ports(dims="[-1, 4]")},
    "model 'net': config.pbtxt cannot be read at 2:": {"net/config.pbtxt": f"{ONNX}\nmax_batch: 1"},
    "calls it 'other'": {"net/config.pbtxt": f'name: "other" {ONNX}'},
    "names version 7, which has no files": {
        "net/config.pbtxt": f"{ONNX} version_policy {{ specific {{ versions: 7 }} }}"
    },
    "for net.onnx, set default_model_filename": {"net/1/model.onnx": None, "net/1/net.onnx": DOUBLE},
    "names the file '../before/config.pbtxt'": {
        "net/config.pbtxt": f'{ONNX} output {{ name: "y" label_filename: "../before/config.pbtxt" }}'
    },
    "model 'before': there is no 1/model.py": {"before/1/model.py": None},
    "EXECUTION_ENV_PATH is 'before/env.tar.gz'": {
        "before/config.pbtxt": PIPELINE["before/config.pbtxt"]
        + ' parameters { key: "EXECUTION_ENV_PATH" value { string_value: "$$TRITON_MODEL_DIRECTORY/env.tar.gz" } }'
    },
    "lies in a version's directory": {"odd/1/config.pbtxt": ""},
}


def only_problem(report):
    (problem,) = report["problems"]
    return problem["reason"], problem["message"]


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_with_its_model(tmp_path, words):
    reason, message = only_problem(validate(saved(tmp_path, FAULTS[words])))
    assert reason == "InvalidRepository"
    assert words in message


def test_a_plan_is_refused_until_its_onnx_file_lies_beside_it(tmp_path):
    plan = {"net/config.pbtxt": f'platform: "tensorrt_plan" max_batch_size: 8 {ports()}', "net/1/model.plan": b"plan"}
    reason, message = only_problem(validate(saved(tmp_path, plan | {"net/1/model.onnx": None})))
    assert reason == "PrebuiltEngine"
    assert message[:29] == "model 'net': 1/model.plan is "
    assert "Put its ONNX file there" in message
    assert validate(saved(tmp_path, plan))["valid"]


def test_a_backend_must_be_in_the_runtime_or_beside_its_model(tmp_path):
    saved(tmp_path, {"old/1/model.savedmodel/saved_model.pb": b"graph"})
    reason, message = only_problem(validate(tmp_path))
    assert reason == "BackendMissing"
    assert message[:46] == "model 'old': it needs the backend 'tensorflow'"
    assert validate(tmp_path, runtime="ours")["valid"]
    assert validate(saved(tmp_path, {"old/libtriton_tensorflow.so": b"library"}))["valid"]


def test_a_graph_that_tensorrt_cannot_take_may_stay_on_onnx_runtime(tmp_path):
    saved(tmp_path, {"net/1/model.onnx": tiny.unknown_operator().SerializeToString()})
    assert only_problem(validate(tmp_path))[0] == "UnsupportedOperator"
    assert validate(tmp_path, models={"net": {"backend": "onnxruntime"}})["valid"]
    assert "which has net" in only_problem(validate(tmp_path, models={"before": {"precision": "fp16"}}))[1]


@pytest.mark.parametrize(("inside", "words"), [("net", "name the directory above it"), ("..", "'models' looks like")])
def test_a_directory_one_level_off_is_pointed_out(tmp_path, inside, words):
    assert words in only_problem(validate(saved(tmp_path / "models") / inside))[1]


def test_a_repository_as_it_is_really_saved_has_the_same_models(tmp_path):
    untidy = {
        "net/config.pbtxt": f"\ufeff# Ann's\r\n{PIPELINE['net/config.pbtxt']} # the network\r\n",
        "net/2/.gitkeep": "",
        "net/01/model.onnx": b"no version",
        "README.md": "Ours.",
        "notes/plan.txt": "No model.",
    }
    litter = {
        ".DS_Store": b"\0",
        "net/1/._model.onnx": b"\0",
        "before/1/__pycache__/model.pyc": b"\0",
        ".git/HEAD": "x",
    }
    clean, really = saved(tmp_path / "clean"), saved(tmp_path / "really", untidy | litter)
    (really / "net/3").mkdir()
    assert read_repository(really).members() == read_repository(clean).members()
    digest = validate(really)["digest"]
    assert digest == validate(saved(tmp_path / "tidier", untidy))["digest"]
    assert digest != validate(clean)["digest"]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("", [10]), ("latest { num_versions: 2 }", [2, 10]), ("all {}", [1, 2, 10]), ("specific { versions: 2 }", [2])],
)
def test_the_version_policy_chooses_what_is_built(tmp_path, policy, versions):
    files = {
        "net/config.pbtxt": f"{ONNX} version_policy {{ {policy} }}",
        "net/2/model.onnx": DOUBLE,
        "net/10/model.onnx": DOUBLE,
    }
    assert [graph.version for graph in read_repository(saved(tmp_path, files)).graphs] == versions


def test_digest_pins_every_file(tmp_path):
    digest = validate(saved(tmp_path))["digest"]
    assert validate(tmp_path, digest=digest.upper())["valid"]
    edited = saved(tmp_path, {"before/1/model.py": "pass"})
    assert only_problem(validate(edited, digest=digest))[0] == "ChecksumMismatch"
