"""Which edits of a repository need a compiler, and the configuration that an engine gets."""

import pytest
from google.protobuf import text_format

from e2e.models import tiny
from enginefleet.api.interface import BatchingStatus, Interface, Tensor
from enginefleet.api.revision import Revision
from enginefleet.api.runtime import Runtime
from enginefleet.api.spec.build import EngineOptions
from enginefleet.api.spec.repository import ModelOptions
from enginefleet.engine.model_repository.served.engine_config import engine_config
from enginefleet.engine.model_repository.served.files import engine_files, unchanged_files
from enginefleet.engine.model_repository.source.contents import read_repository
from enginefleet.engine.onnx.prepare import prepare
from enginefleet.serving.tracebacks import python_failure
from tests.unit.engine.model_repository.repositories import DOUBLE, PIPELINE, ensemble, ports, saved, step

OTHER = {"other/1/model.onnx": tiny.times(3).SerializeToString()}
NET = PIPELINE["net/config.pbtxt"]


def revision(directory, changes=None, **fields):
    members = read_repository(saved(directory, OTHER | (changes or {}))).members()
    runtime = Runtime(triton_image="triton")
    return Revision(runtime_name="r", runtime=runtime, source_digest=directory.name, members=members, **fields)


@pytest.mark.parametrize(
    ("changes", "fields", "compiled"),
    [
        ({"before/1/model.py": "pass"}, {}, []),
        ({"all/config.pbtxt": ensemble(step("net", "x", "y"))}, {}, []),
        ({"net/labels.txt": "cat", "net/config.pbtxt": f"{NET} instance_group {{ count: 2 }}"}, {}, []),
        ({"net/1/model.onnx": None, "net/2/model.onnx": DOUBLE}, {}, []),
        ({"net/1/model.onnx": tiny.times(4).SerializeToString()}, {}, ["net/1"]),
        ({"net/config.pbtxt": NET.replace(": 8", ": 16")}, {}, ["net/1"]),
        ({}, {"models": {"other": {"precision": "fp16"}}}, ["other/1"]),
        ({}, {"engine": {"precision": "fp16"}}, ["net/1", "other/1"]),
        ({}, {"overrides": [{"selector": {"classes": ["l4-sm89"]}, "precision": "fp32"}]}, ["net/1", "other/1"]),
    ],
)
def test_an_edit_compiles_only_the_networks_that_it_changes(tmp_path, changes, fields, compiled):
    before, after = revision(tmp_path / "before"), revision(tmp_path / "after", changes, **fields)
    known = before.plan_keys("l4-sm89").values()
    assert [name for name, key in after.plan_keys("l4-sm89").items() if key not in known] == compiled
    assert (before.engine_key("team", "l4-sm89") != after.engine_key("team", "l4-sm89")) == bool(compiled)


def graph_with(directory, config, model=DOUBLE):
    (graph,) = read_repository(
        saved(directory, {"net/config.pbtxt": config, "net/1/model.onnx": model, "all/config.pbtxt": None})
    ).graphs
    return graph


def test_the_models_own_options_outrank_its_configuration_and_that_the_defaults(tmp_path):
    defaults, own = EngineOptions(max_batch_size=2, precision="fp16"), ModelOptions(max_batch_size=32)
    assert graph_with(tmp_path, None).engine_options(defaults, ModelOptions()) == defaults
    assert graph_with(tmp_path, NET).engine_options(defaults, ModelOptions()).max_batch_size == 8
    assert graph_with(tmp_path, NET).engine_options(defaults, own) == defaults.replace(max_batch_size=32)


def test_an_axis_that_the_configuration_fixes_is_built_at_that_size(tmp_path):
    config = 'backend: "onnxruntime" max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [3000] }'
    graph = graph_with(tmp_path, config, tiny.scored().SerializeToString())
    options = graph.engine_options(EngineOptions(), ModelOptions())
    (profile,) = prepare(tmp_path / graph.file, options, tmp_path, graph.fixed_shapes).profiles
    assert profile["x"].min == [1, 3000]
    assert profile["x"].max == [8, 3000]


def verified_interface(*, batches):
    x, y = (Tensor(name=name, datatype="FP32", shape=[-1, 4]) for name in "xy")
    shapes = {"x": {"min": [1, 4], "opt": [4, 4], "max": [8, 4]}}
    return Interface(inputs=[x], outputs=[y], accepted_shapes=[shapes], joining=BatchingStatus(enabled=batches))


ENGINE = 'name: "net" backend: "tensorrt" instance_group { count: 1 profile: "0" }'
WARMUP = 'model_warmup {{ name: "w" batch_size: {} inputs {{ key: "x" value {{ dims: {} zero_data: true }} }} }}'
BATCHED = f"{ENGINE} max_batch_size: 8 {ports()}"
ONE_ROW = f"{ENGINE} max_batch_size: 1 {ports()}"
STATE = 'state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 4 }'


@pytest.mark.parametrize(
    ("given", "batches", "expected"),
    [
        (None, True, f"{BATCHED} dynamic_batching {{}}"),
        (None, False, f"{ENGINE} {ports(dims='[-1, 4]')}"),
        (f'backend: "onnxruntime" {ports(dims="[-1, 4]")}', True, f"{ENGINE} {ports(dims='[-1, 4]')}"),
        (f'backend: "onnxruntime" {ports(dims="[-1]")}', True, f"{BATCHED} dynamic_batching {{}}"),
        (
            f"{NET} dynamic_batching {{ max_queue_delay_microseconds: 5 }} {WARMUP.format(2, [4])}"
            ' parameters { key: "intra_op_thread_count" value { string_value: "2" } }',
            True,
            f"{BATCHED} dynamic_batching {{ max_queue_delay_microseconds: 5 }} {WARMUP.format(2, [4])}",
        ),
        (
            f"{NET} dynamic_batching {{}} {WARMUP.format(2, [4])}",
            False,
            f"{ENGINE} {ports(dims='[-1, 4]')} {WARMUP.format(1, [1, 4])}",
        ),
        (f"{NET} sequence_batching {{ direct {{}} }}", True, f"{BATCHED} sequence_batching {{ direct {{}} }}"),
        (
            f"{NET} sequence_batching {{ oldest {{ preferred_batch_size: [4, 16] }} }}",
            True,
            f"{BATCHED} sequence_batching {{ oldest {{ preferred_batch_size: 4 }} }}",
        ),
        (
            f"{NET} sequence_batching {{ direct {{ minimum_slot_utilization: 1 }} {STATE} }} {WARMUP.format(2, [4])}",
            False,
            f"{ONE_ROW} sequence_batching {{ oldest {{ max_candidate_sequences: 8 }} {STATE} }}"
            f" {WARMUP.format(1, [4])}",
        ),
        (
            f"{NET} sequence_batching {{ oldest {{ max_candidate_sequences: 50 preferred_batch_size: 4 }} }}",
            False,
            f"{ONE_ROW} sequence_batching {{ oldest {{ max_candidate_sequences: 50 }} }}",
        ),
    ],
)
def test_clients_keep_their_shapes_and_rows_that_mix_are_never_batched(tmp_path, given, batches, expected):
    config = engine_config(graph_with(tmp_path, given), [verified_interface(batches=batches)])
    assert config == text_format.Parse(expected, type(config)())


def test_an_agent_loads_no_file_of_the_tenants_but_labels(tmp_path):
    labelled = 'backend: "onnxruntime" max_batch_size: 8 output { name: "y" label_filename: "labels.txt" }'
    extra = {
        "net/config.pbtxt": labelled,
        "net/labels.txt": "cat",
        "net/libtriton_tensorrt.so": b"",
        "net/notes.txt": "",
    }
    found = read_repository(saved(tmp_path, extra | {"before/triton_python_backend_stub": b"", "README.md": ""}))
    configs = {"net": engine_config(found.graphs[0], [verified_interface(batches=True)])}
    assert list(engine_files(found.graphs, configs, {"net/1": "key"}).source_files) == ["net/labels.txt"]
    rest = unchanged_files(found, configs, {})
    assert {"README.md", "net/notes.txt", "before/1/model.py", "all/config.pbtxt"} <= rest.source_files.keys()
    assert not {"net/1/model.onnx", "net/config.pbtxt", "net/libtriton_tensorrt.so"} & rest.source_files.keys()
    assert list(rest.texts) == ["all/1/.keep"]
    assert rest.executables == ["before/triton_python_backend_stub"]


@pytest.mark.parametrize("newline", ["\n", "\\n"])
def test_a_traceback_is_read_from_either_form_of_tritons_log(newline):
    entry = (
        "E0101 00:00:00.1 7 model_lifecycle.cc:641] failed to load 'pre' version 1: Internal: ModuleNotFoundError:"
        " No module named 'cv2'||At:|  /engines/engines/l4/repository/pre/1/model.py(3): <module>|"
        "  <frozen importlib._bootstrap>(241): _call_with_frames_removed|\n"
    )
    found = python_failure([*entry.replace("|", newline).splitlines(keepends=True), "I0101 00:00:00.2 7 x] Stopped\n"])
    assert found["reason"] == "MissingPythonModule"
    assert found["evidence"] == ["ModuleNotFoundError: No module named 'cv2'", "at pre/1/model.py(3): <module>"]
    assert python_failure(["E0101 00:00:00.1 7 x] failed to load 'net' version 1: Internal: out of memory\n"]) == {}
